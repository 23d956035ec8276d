from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import TableView

class CacheView:
    stamp: int
    def __init__(
        self,
        backend: Backend,
        entries: Tensor,
        sketch: Tensor,
        rows: TableView,
        table_rows: int,
        near: Tensor,
        counters: Tensor,
    ) -> None: ...
    def probe(
        self, ids: Tensor, slots: Tensor, misses: Tensor, wanted: Tensor, for_write: bool
    ) -> None: ...
    def fill(self, misses: Tensor, wanted: Tensor, rows: Tensor, uses: int) -> None: ...
    def age(self, halve: bool, expire: bool) -> None: ...
