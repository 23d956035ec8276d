from collections.abc import Iterable
from typing import Any

class Snapshot:
    def __init__(
        self,
        entries: Iterable[tuple[dict[Any, Any], object]],
        attributes: Iterable[tuple[object, str]] = (),
    ) -> None: ...
    def is_current(self) -> bool: ...

def same_objects(these: list[Any], those: list[Any]) -> bool: ...
