"""What the host knows of each store of keys. key_store.hpp describes the device's side."""

from libc.stdint cimport int64_t, uintptr_t
from libcpp.vector cimport vector

from wholestore.bindings cimport keys as native
from wholestore.bindings.core cimport Element, byte
from wholestore.bindings.keys cimport KeyColumn

import weakref

from wholestore.errors import BackendError


cdef class KeyLedger:
    """The numbers of one store. A subclass has its memory, and these two methods:

    `reserve(count)` makes room for so many keys. If it is `watched`, `changed(keys, dropped, added,
    blank)` follows a change on any rank. If it is `followed`, those are two slices of int64 keys.
    """

    def __init__(self, int ranks):
        self.counts_by_rank.resize(ranks)
        self.weak, self.column_owners, self.admit_after = weakref.ref(self), [], 1

    @property
    def counts(self):
        return self.counts_by_rank

    @counts.setter
    def counts(self, counts):
        self.counts_by_rank = counts

    def describe(
        self, uintptr_t buckets, int64_t size, uintptr_t keys, uintptr_t usage, columns,
        int64_t room,
    ):
        """Each column is an object that has its memory while it lives, and a KeyColumn's fields."""
        cdef vector[KeyColumn] described
        cdef KeyColumn column
        cdef uintptr_t rows
        cdef int element
        owners = []
        for owner, rows, column.row_bytes, element, column.deviation, column.pattern in columns:
            owners.append(weakref.ref(owner))
            column.rows, column.element = <byte*>rows, <Element>element
            described.push_back(column)
        self.store.shard.index.buckets = <native.KeyBucket*>buckets
        self.store.shard.index.size = size
        self.store.keys, self.store.usage = <int64_t*>keys, <int64_t*>usage
        self.columns, self.column_owners, self.room = described, owners, room

    def spare_anew(self):
        """The next call that may evict counts the held keys again."""
        self.spared_from = 0

    cpdef check_intact(self):
        if self.damaged:
            raise BackendError(
                "an earlier call failed while it moved this table's rows; create the table "
                "again, and load a checkpoint"
            )


cdef class Holding:
    """While it lasts, a lookup's keys are spared in these stores, which it does not keep alive."""

    cdef list ledgers

    def __init__(self, list ledgers, bint is_spared):
        self.ledgers = [(<KeyLedger?>ledger).weak for ledger in ledgers]
        for ledger in ledgers:
            (<KeyLedger>ledger).holds += 1
            (<KeyLedger>ledger).spared_from *= is_spared

    def __del__(self):
        self.release()

    def release(self):
        cdef KeyLedger ledger
        for weak in self.ledgers:
            if (ledger := weak()) is not None:
                ledger.holds, ledger.spared_from = max(0, ledger.holds - 1), 0
        self.ledgers = []

    def places_among(self, list ledgers):
        """Each store's place among those, or -1. None stands for the same places."""
        held = [weak() for weak in self.ledgers]
        if held == ledgers:
            return None
        places = {ledger: place for place, ledger in enumerate(ledgers)}
        return [places.get(ledger, -1) for ledger in held]


def end_steps(list ledgers):
    for ledger in ledgers:
        (<KeyLedger?>ledger).step_began = 0
        (<KeyLedger>ledger).steps += 1
