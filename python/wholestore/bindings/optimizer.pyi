from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import PartitionView, TableView

_Rows = Iterable[Tensor | tuple[Tensor, int, Tensor | None, Tensor | None, Tensor | None]]

class GradientGroups:
    memory: Any
    def __init__(
        self,
        backend: Backend,
        order: Tensor,
        starts: Tensor,
        summary: Tensor,
        rows: _Rows,
        width: int,
        scale: float,
    ) -> None: ...
    @staticmethod
    def of_lone_rank(
        backend: Backend,
        partition: PartitionView,
        bound: int,
        ids: Tensor,
        rows: _Rows,
        width: int,
        scale: float,
        empty: Callable[[Sequence[int]], Tensor],
    ) -> GradientGroups: ...
    def sum(self, out: Tensor) -> None: ...

class UpdatePlan:
    def __init__(self, targets: list[Any]) -> None: ...
    def forget(self) -> None: ...
    def begin(self, rules: list[Any], recorded: bool = False) -> StepTables: ...

class StepTables:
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

def count_before(shard_rows: Tensor, size: int, bounds: Tensor, counts: Tensor) -> None: ...
def owners_workspace(backend: Backend, ids: int, rows: int, width: int, tables: int) -> int: ...
def with_allocator(backend: Backend, allocate: Callable[[int], Tensor]) -> Backend: ...
def apply_updates(backend: Backend, updates: Iterable[PreparedUpdate]) -> None: ...
