from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import TableView

class GradientGroups:
    def __init__(
        self,
        backend: Backend,
        order: Tensor,
        starts: Tensor,
        first_rows: Tensor,
        other_rows: Tensor,
        scale: float,
    ) -> None: ...
    def sum(self, out: Tensor) -> None: ...
    def update(
        self,
        shard: TableView,
        shard_rows: Tensor,
        first_row: int,
        noise_key: int,
        rule: object,
        cached: tuple[TableView, Tensor] | None,
    ) -> None: ...
