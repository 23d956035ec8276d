from collections.abc import Callable, Iterable
from typing import NoReturn

from torch import Tensor

from wholestore.bindings.backend import Backend

CLAIMS_BYTES: int

class RowClaims:
    def __init__(self, descriptor: int, creates: bool) -> None: ...

class Turns:
    def __init__(
        self, claims: RowClaims, table: int, first_id: int, ranks: int, timeout: float
    ) -> None: ...
    def with_rows(self, work: Callable[[], object], part: int = 0, parts: int = 1) -> None: ...

class PartitionView:
    def __init__(self, starts: Tensor, shard_rows: int) -> None: ...

class TableView:
    on_host: bool
    row_ids: Tensor | None
    def __init__(
        self,
        rows: int,
        row_bytes: int,
        element: int,
        keep: object,
        base: int,
        origins: Tensor | None = None,
        partition: PartitionView | None = None,
    ) -> None: ...
    @property
    def address(self) -> int: ...
    def __bytes__(self) -> bytes: ...
    def count_in(self, counters: Tensor, own_first: int, own_end: int) -> None: ...

def gather(
    backend: Backend, table: TableView, ids: Tensor, out: Tensor, element: int, skips: int
) -> None: ...
def coded_bytes(codec: int, width: int) -> int: ...
def gather_decoded(
    backend: Backend,
    table: TableView,
    codec: int,
    width: int,
    ids: Tensor,
    out: Tensor,
    skip_negative: bool,
) -> None: ...
def write_workspace(
    backend: Backend, table: TableView, ids: Tensor, adds: bool
) -> Tensor | None: ...
def scatter(
    backend: Backend,
    table: TableView,
    ids: Tensor,
    values: Tensor,
    element: int,
    assume_unique: bool,
    turns: Turns | None = None,
    workspace: Tensor | None = None,
    part: int = 0,
    parts: int = 1,
) -> None: ...
def scatter_add(
    backend: Backend,
    table: TableView,
    ids: Tensor,
    values: Tensor,
    turns: Turns | None = None,
    workspace: Tensor | None = None,
) -> None: ...
def route(
    backend: Backend,
    partition: PartitionView,
    rows: int,
    own: tuple[int, int],
    ids: Tensor,
    skips: int,
    shard_rows: Tensor,
    slots: Tensor,
    order: Tensor,
    starts: Tensor,
    summary: Tensor,
) -> None: ...
def stack_ids(
    backend: Backend, lookups: Iterable[tuple[Tensor, PartitionView, Tensor]], out: Tensor
) -> None: ...
def fill_normal(
    backend: Backend, table: TableView, seed: int, first_row: int, deviation: float
) -> None: ...
def raise_bad_id(id: int, rows: int) -> NoReturn: ...
