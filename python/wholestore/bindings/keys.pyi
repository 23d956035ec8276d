from torch import Tensor

from wholestore.bindings.backend import Backend

BUCKET_BYTES: int
BUCKET_ENTRIES: int
SLOTS_OF_RANK: int
USE_BITS: int

Batch = tuple[Tensor, Tensor | None, Tensor | None, bool, bool]

def find_keys(
    backend: Backend, shards: Tensor, ranks: int, batch: Batch, slots: Tensor
) -> None: ...
def index_keys(
    backend: Backend, buckets: int, size: int, keys: Tensor, first_slot: int
) -> None: ...

class Numbering:
    def __init__(
        self, backend: Backend, batch: Batch, ranks: int, tables: int, bits: int, ids: Tensor
    ) -> None: ...
    def list_distinct(
        self, order: Tensor, starts: Tensor, summary: Tensor, out: Tensor, counts: Tensor | None
    ) -> None: ...
