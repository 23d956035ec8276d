"""Adding and dropping the keys that a refresh brings, at their owners."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from wholestore.persist.reading.refresh import Delta, ids_of
from wholestore.persist.stored.keyed import restore_clock, restore_waiting
from wholestore.persist.stored.manifest import Manifest
from wholestore.table.ids.key_set import KeySet, changing, key_set_of
from wholestore.table.shards.in_memory import Shards
from wholestore.table.table import RowBlock, Table


class _Planned(NamedTuple):
    array: str
    keys: KeySet
    shards: Shards
    dropped: torch.Tensor  # slots
    added: torch.Tensor
    used: list[RowBlock]
    is_frozen: bool


class KeyDeltas:
    """Making it only reads, so lookups go on. The rest is collective, and comes in this order."""

    def __init__(
        self, operation: str, manifest: Manifest, deltas: Sequence[tuple[str, Table, Delta]]
    ) -> None:
        self._operation, self._manifest, self._planned = operation, manifest, list[_Planned]()
        for array, table, (written, removed, used) in deltas:
            keys, shards = key_set_of(table), table.shards
            dropped = keys.slots.find(removed)
            lacking = [ids[keys.slots.find(ids) < 0] for ids in map(ids_of, written)]
            added = torch.cat([removed[:0], *lacking])
            self._planned.append(
                _Planned(array, keys, shards, dropped[dropped >= 0], added, used, table.frozen)
            )

    def reserve(self) -> None:
        """Once nothing reads the tables, since an index may be built anew. No key changes."""
        with self._changing():
            for _, keys, _, dropped, added, _, _ in self._planned:
                keys.slots.reserve(keys.slots.count + len(added) - len(dropped))

    def apply(self) -> None:
        with self._changing():
            for array, keys, shards, dropped, added, _, _ in self._planned:
                restore_clock(keys, self._manifest.arrays[array]["keyed"])
                keys.slots.apply(keys.slots.prepare(dropped, added), shards.blank())

    def restore_usage(self) -> None:
        """It matters only to training, so lookups need not wait for it."""
        with self._changing(moves=False):
            for array, keys, _, _, _, used, is_frozen in self._planned:
                for block in used:
                    assert keys.usage is not None
                    slots, uses = keys.slots.find(ids_of(block)), block.rows
                    if not (held := slots >= 0).all():  # since a later step has removed some
                        slots, uses = slots[held], uses[held]
                    keys.usage.rows.scatter(slots, uses, assume_unique=True)
                if not is_frozen:
                    restore_waiting(keys, self._manifest, self._manifest.arrays[array]["keyed"])

    @contextmanager
    def _changing(self, moves: bool = True) -> Iterator[None]:
        if not (key_sets := [each.keys for each in self._planned]):
            yield
            return
        with (
            key_sets[0].job.moving_keys(self._operation, moves),
            changing(self._operation, key_sets),
        ):
            yield
