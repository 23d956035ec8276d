from collections.abc import Callable, Iterable, Sequence
from typing import Any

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
        rows: Iterable[Tensor | tuple[Tensor, int, Tensor | None, Tensor | None, Tensor | None]],
        width: int,
        scale: float,
    ) -> None: ...
    def sum(self, out: Tensor) -> None: ...

class StepTables:
    def __init__(self, targets: list[Any], rules: list[Any], recorded: bool = False) -> None: ...
    def prepare(
        self,
        gradients: GradientGroups,
        shard_rows: Tensor,
        places: Sequence[int],
        first_rows: Sequence[int],
        used: Sequence[int],
        caches: dict[int, tuple[TableView, Tensor]],
    ) -> PreparedUpdate: ...
    def count_step(self, used: Sequence[int]) -> None: ...

class PreparedUpdate: ...

def owners_workspace(backend: Backend, ids: int, rows: int, width: int, tables: int) -> int: ...
def with_allocator(backend: Backend, allocate: Callable[[int], Tensor]) -> Backend: ...
def apply_updates(backend: Backend, updates: Iterable[PreparedUpdate]) -> None: ...
