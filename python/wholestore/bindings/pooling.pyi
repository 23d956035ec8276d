from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.rows import PartitionView, TableView

MODES: dict[str, int]

class FeatureParts:
    counts: list[int]
    first_ids: list[int]
    first_bags: list[int]
    shapes: dict[int, tuple[int, ...]]
    weights: dict[int, Tensor]
    def __init__(
        self,
        inputs: list[object],
        has_last_offsets: Iterable[bool | None],
        check: Callable[[int], Sequence[object]],
        tensor_type: type[Tensor],
        ordinal: int,
    ) -> None: ...

class FeaturePlan:
    def __init__(
        self,
        backend: Backend,
        features: Iterable[tuple[TableView | None, int | None, int | None, int, int, int, str]],
        unit: int,
        upload: Callable[[bytes], Tensor],
    ) -> None: ...
    def pack(
        self,
        parts: FeatureParts,
        its_weights: dict[int, Tensor],
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        firsts: Tensor,
    ) -> None: ...

class PackedCall:
    def __init__(
        self,
        plan: FeaturePlan,
        ids: Tensor,
        offsets: Tensor | None,
        count: int,
        size: int,
        weights: Tensor | None,
        firsts: Tensor | None,
    ) -> None: ...
    def label(self, ids: Tensor | None, table_of: Tensor, cell_of: Tensor) -> None: ...
    def pool(
        self,
        reader: int,
        first_bag: int,
        end_bag: int,
        element: int,
        codec: int | None,
        out: Tensor,
        out_element: int,
        divisors: Tensor | None,
        winners: Tensor | None,
        buffer: TableView | None = None,
        slots: Tensor | None = None,
        first_slot: int = 0,
        table_of: Tensor | None = None,
    ) -> None: ...

def plain_batch(
    ids: object, offsets: object, features: int, most: int, tensor_type: type, ordinal: int
) -> int: ...
def stacked_tables(tables: Sequence[tuple[PartitionView, Tensor] | None]) -> bytes: ...
def stack_labelled_ids(
    backend: Backend, ids: Tensor, table_of: Tensor, tables: Tensor, with_padding: bool, out: Tensor
) -> None: ...
