from collections.abc import Iterable

from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import TableView

class GradientGroups:
    def __init__(
        self,
        backend: Backend,
        order: Tensor,
        starts: Tensor,
        summary: Tensor,
        rows: Iterable[Tensor | tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]],
        width: int,
        scale: float,
    ) -> None: ...
    def sum(self, out: Tensor) -> None: ...
    def prepare_update(
        self,
        shard_rows: Tensor,
        tables: Iterable[tuple[TableView, int, int, int, object, tuple[TableView, Tensor] | None]],
    ) -> PreparedUpdate: ...

class PreparedUpdate: ...

def apply_updates(backend: Backend, updates: Iterable[PreparedUpdate]) -> None: ...
