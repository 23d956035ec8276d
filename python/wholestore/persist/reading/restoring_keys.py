"""Giving keyed tables the keys of a checkpoint, at their owners, before their rows are filled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch

from wholestore.errors import InvalidValueError
from wholestore.persist.reading.refresh import Delta, Targets
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.ids import OwnIds, ids_of
from wholestore.persist.stored.keys import OwnKeys, SavedKeys
from wholestore.table.ids.key_set import KeySet, changing, key_set_of, rearranging
from wholestore.table.ids.slots import KeySlots
from wholestore.table.table import RowBlock, Table


class _KeyDelta(NamedTuple):
    saved: SavedKeys
    table: Table
    keys: KeySet
    dropped: torch.Tensor  # slots
    added: torch.Tensor
    used: list[RowBlock]


class KeyRestorer:
    """Its steps come in the order of its methods, and all but `plan` are collective.

    Until `reserve` it only reads, so lookups go on. A table that has `own` ids is loaded in full.
    """

    def __init__(
        self, operation: str, tables: Targets, own: Mapping[SavedArray, OwnIds], strict: bool
    ) -> None:
        self._operation, self._deltas = operation, list[_KeyDelta]()
        self._tables = {array: table for array, table in tables.items() if table.keyed}
        self._own = {array: cast(OwnKeys, own[array]) for array in self._tables if array in own}
        self._adding: set[SavedArray] = set()  # states that bring their keys into their table
        decided = {table.ids for table in self._tables.values() if not table.is_companion}
        for array, saved in self._own.items():
            table = self._tables[array]
            # A warm start may have left the table out, and then must not change it.
            if table.ids not in decided and strict and not key_set_of(table).frozen:
                self._adding.add(array)
                if not table.ids.takes_all(table.count + _count_lacking(operation, table, saved)):
                    raise InvalidValueError(
                        f"{operation}: the keys of {array} and those of its table are more than "
                        "the capacity; load the table and its optimizer in one call"
                    )

    def plan(self, deltas: Mapping[SavedArray, Delta]) -> None:
        for array, table in self._tables.items():
            if array in deltas and not table.is_companion:
                (written, removed, used), keys = deltas[array], key_set_of(table)
                dropped = keys.slots.find(removed)
                lacking = [ids[keys.slots.find(ids) < 0] for ids in map(ids_of, written)]
                change = dropped[dropped >= 0], torch.cat([removed[:0], *lacking]), used
                self._deltas.append(_KeyDelta(cast(SavedKeys, array.ids), table, keys, *change))

    def reserve(self) -> None:
        """Once nothing reads the tables, since an index may be built anew. No key changes."""
        with self._changing():
            for _, _, keys, dropped, added, _ in self._deltas:
                keys.slots.reserve(keys.slots.count + len(added) - len(dropped))

    def apply(self) -> None:
        with self._changing():
            for saved, table, keys, dropped, added, _ in self._deltas:
                _restore_clock(keys, saved)
                keys.slots.apply(keys.slots.prepare(dropped, added), table.shards.blank())
        for array, own in self._own.items():
            if (table := self._tables[array]).is_companion:
                _add_keys_of_state(self._operation, table, own, array in self._adding)
            else:
                _replace_keys(self._operation, table, cast(SavedKeys, array.ids), own)

    def restore_usage(self) -> None:
        """It matters only to training, so lookups need not wait for it."""
        with self._changing(moves=False):
            for saved, table, keys, _, _, used in self._deltas:
                for block in used:
                    assert keys.usage is not None
                    slots, uses = keys.slots.find(ids_of(block)), block.rows
                    if not (held := slots >= 0).all():  # since a later step has removed some
                        slots, uses = slots[held], uses[held]
                    keys.usage.rows.scatter(slots, uses, assume_unique=True)
                if not table.frozen:
                    _restore_waiting(keys, saved)

    @contextmanager
    def _changing(self, moves: bool = True) -> Iterator[None]:
        if not (key_sets := [each.keys for each in self._deltas]):
            yield
            return
        with (
            key_sets[0].job.moving_keys(self._operation, moves),
            changing(self._operation, key_sets),
        ):
            yield


def _count_lacking(operation: str, table: Table, own: OwnKeys) -> int:
    """How many of all ranks' saved keys the table does not hold."""
    with table.job.vote(operation) as vote:
        lacking = int((table.ids.slots_of(own.keys) < 0).sum())
        counts = vote.send_counts([lacking] * table.job.size)
    return sum(counts.value)


def _replace_keys(operation: str, table: Table, saved: SavedKeys, own: OwnKeys) -> None:
    """The table then has just these keys. Those that it had keep their slots."""
    keys, shards = key_set_of(table), table.shards
    with rearranging(operation, keys):
        _restore_clock(keys, saved)
        _restore(keys.slots, own, None if shards.paged else shards.blank())
        _restore_waiting(keys, saved)


def _add_keys_of_state(operation: str, table: Table, own: OwnKeys, adds: bool) -> None:
    """For an optimizer's state. No key goes, and an unsaved one's state begins anew."""
    keys, shards = key_set_of(table), table.shards
    with rearranging(operation, keys):
        held = keys.slots.find(own.keys) >= 0
        if int(held.sum()) < keys.slots.count:
            shards.renew()
        if adds and not held.all():
            keys.slots.add(own.keys[~held])


def _restore_clock(keys: KeySet, saved: SavedKeys) -> None:
    """Before the keys of a saved table, and their usage, take the place of these."""
    entry, has_uses = saved.described, "uses" in saved.held.arrays
    keys.seed, keys.slots.step_began = entry["seed"], 0
    keys.clock = entry["clock"] if has_uses else max(keys.clock, entry["clock"])
    keys.uses_since_aging = entry.get("uses_since_aging", 0)
    keys.slots.spare_anew()


def _restore_waiting(keys: KeySet, saved: SavedKeys) -> None:
    if (waiting := keys.slots.waiting) is not None:
        # Only these can be too many, where ranks are merged.
        _restore(waiting, saved.waiting.own(keys.job).best(waiting.capacity, "lru"), None)


def _restore(slots: KeySlots, own: OwnKeys, blank: object) -> None:
    unsaved = torch.ones(slots.count + 1, dtype=torch.bool, device=slots.runtime.device)
    found = slots.find(own.keys)
    unsaved[found] = False  # -1 is the spare last
    slots.apply(slots.prepare(unsaved[:-1].nonzero()[:, 0], own.keys[found < 0]), blank)
    if slots.usage is not None and own.uses is not None:
        slots.usage.rows.scatter(slots.find(own.keys), own.uses, assume_unique=True)
