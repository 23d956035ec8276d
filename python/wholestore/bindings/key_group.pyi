from collections.abc import Callable, Sequence

from torch import Tensor

from wholestore.bindings.backend import Backend
from wholestore.bindings.key_ledger import KeyLedger
from wholestore.bindings.keys import Batch

TRAIN: int
WRITE: int
REMOVE: int

def shares(total: int, limits: Sequence[int]) -> list[int]: ...

class KeyGroup:
    bounded: bool
    changes: bool
    refuses: bool
    outgrown: int

    def __init__(
        self,
        backend: Backend,
        upload: Callable[..., Tensor] | None,
        ledgers: Sequence[KeyLedger],
        rank: int,
        ranks: int,
    ) -> None: ...
    def begin(self, until_step: bool | Sequence[bool]) -> bool: ...
    def survey(self, batch: Batch, use: int, held: Sequence[Batch]) -> None: ...
    def own_reports(self) -> list[int]: ...
    def hear(self, reports: list[list[int]]) -> list[int]: ...
    def settle(self) -> bool: ...
    def plan_exactly(self, items: Tensor, dropped: int) -> None: ...
    def take_memory(self) -> None: ...
    def apply(self, blank: object) -> None: ...
