from collections.abc import Sequence
from typing import Self

class KeyLedger:
    count: int
    counts: list[int]
    room: int
    steps: int
    waiting: Self | None
    capacity: int
    admit_after: int
    clock: int
    step_began: int
    uses_since_aging: int
    changes: int
    moves: int
    inserts: int
    evictions: int
    too_rare: int
    without_room: int
    seed: int
    padding: int | None
    by_uses: bool
    watched: bool
    followed: bool
    wanted: int
    defers: bool
    untold: bool
    damaged: bool

    def __init__(self, ranks: int) -> None: ...
    def describe(
        self,
        buckets: int,
        size: int,
        keys: int,
        usage: int,
        columns: Sequence[tuple[object, int, int, int, float, int]],
        room: int,
    ) -> None: ...
    def spare_anew(self) -> None: ...
    def check_intact(self) -> None: ...

class Holding:
    def __init__(self, ledgers: Sequence[KeyLedger], is_spared: bool) -> None: ...
    def release(self) -> None: ...
    def places_among(self, ledgers: Sequence[KeyLedger]) -> list[int] | None: ...

def end_steps(ledgers: Sequence[KeyLedger]) -> None: ...
