"""The host's side of admitting and evicting keys, with no Python for each table.

key_store.hpp describes the device's side.
"""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy
from libcpp.span cimport span
from libcpp.vector cimport vector

from wholestore.bindings cimport keys as native
from wholestore.bindings.backend cimport Backend, Call, address, address_or_null, begin
from wholestore.bindings.core cimport Execution, byte
from wholestore.bindings.key_ledger cimport KeyLedger
from wholestore.bindings.keys cimport (
    KeyChange, KeyColumn, Keying, KeyShard, KeyStore, KeyUse, StoreSpans, batch_of
)

from wholestore.errors import BackendError, InvalidValueError

TRAIN, WRITE, REMOVE = <int>KeyUse.train, <int>KeyUse.write, <int>KeyUse.remove

cdef enum:
    # A victim is the lowest of about so many keys, and all keys of a small store are looked at.
    kSampledForEach = 16
    kLeastSampled = 64
    # Counts are halved after so many uses for each key of the capacity, or of so many keys. It
    # is spread over the last hundredth of those uses, so that no call reads all counts.
    kUsesInAPeriod = 10
    kLeastAged = 1000
    kAgingShare = 100
    kMostKeys = 1 << 30
    kStripedStores = 256


def shares(int64_t total, vector[int64_t] limits):
    """In proportion to the limits, whose sum is at least `total`."""
    cdef vector[int64_t] found = limits
    share(total, limits, found)
    return found


cdef int share(int64_t total, vector[int64_t]& limits, vector[int64_t]& found) except -1:
    native.share_out(
        total, span[int64_t](limits.data(), limits.size()), span[int64_t](found.data(), found.size())
    )
    return 0


cdef struct Report:
    # What a rank tells the others of a store, as pairs in four words.
    uint32_t count, spared, to_add, to_drop, uses, too_rare
    uint32_t provided  # how many it has the memory to evict
    uint32_t untold


cdef struct Outcome:
    int64_t sampled, aged, uses_since_aging  # the first two of this rank
    int64_t inserts, evictions, drops, too_rare, without_room  # of all ranks


cdef enum:
    kReportWords = 4


cdef class KeyGroup:
    """One change to any number of stores: `survey`, `settle`, `take_memory` and `apply`.

    `upload` gives a bytearray as a tensor on the device, and is None for the CPU.
    """

    cdef Backend backend
    cdef object upload, items, workspace, logged
    cdef object packed  # on a GPU, the memory for what `_pack` uploads
    cdef list ledgers  # the tables', and then those of the keys that wait
    cdef Py_ssize_t tables, size
    cdef int rank, ranks
    cdef KeyUse use
    cdef KeyChange change
    cdef vector[KeyStore] stores
    cdef vector[Report] reports  # by store and rank
    cdef vector[Outcome] outcomes
    cdef vector[int64_t] counts_after
    cdef readonly bint bounded, changes, refuses
    cdef readonly int64_t outgrown  # the capacity of a table that has no room for the first time

    def __init__(self, Backend backend, upload, list ledgers, int rank, int ranks):
        cdef KeyLedger ledger
        cdef Py_ssize_t s
        self.backend, self.upload, self.rank, self.ranks = backend, upload, rank, ranks
        self.ledgers, self.tables = list(ledgers), len(ledgers)
        self.stores.resize(self.tables)
        for s in range(self.tables):
            ledger = ledgers[s]
            self.bounded |= ledger.capacity > 0
            if ledger.waiting is not None:
                self.stores[s].waiting = len(self.ledgers)
                self.ledgers.append(ledger.waiting)
        self.size = len(self.ledgers)
        if self.size > 1 << (64 - native.kScoreBits):
            raise InvalidValueError(f"a call takes at most 32,768 keyed tables, not {self.tables}")
        for ledger in self.ledgers:
            ledger.check_intact()
        self.stores.resize(self.size)
        self.outcomes.resize(self.size)
        self.reports.resize(self.size * ranks)
        self.counts_after.resize(self.size * ranks)

    def begin(self, until_step):
        """Of a call that uses keys. Returns whether earlier lookups' keys must be spared anew.

        `until_step` says for all tables, or for each, whether an optimizer's step will follow.
        """
        cdef KeyLedger ledger
        cdef Py_ssize_t s
        cdef bint anew = False, for_all = isinstance(until_step, bool)
        for s in range(self.tables):
            ledger = self.ledgers[s]
            ledger.clock += 1
            self.stores[s].step_began = ledger.clock
            if until_step if for_all else until_step[s]:
                self.stores[s].step_began = ledger.step_began = ledger.step_began or ledger.clock
            if ledger.holds == 0 or ledger.spared_from == 0:
                ledger.spared_from, ledger.spared = ledger.clock, 0
                anew |= ledger.holds > 0 and ledger.store.usage != NULL
            if ledger.waiting is not None:
                ledger.waiting.clock = ledger.waiting.spared_from = ledger.clock
                ledger.waiting.spared = 0
        return anew

    def survey(self, batch, int use, held):
        """It spares the keys of the `held` batches too, and makes room for those that may come.

        On a GPU, this is a change's one wait.
        """
        cdef native.KeySurvey survey
        cdef Py_ssize_t s, stripe, counter
        cdef vector[int64_t] sums = vector[int64_t](self.size * native.kCounters)
        self.use, survey.store_count = <KeyUse>use, self.size
        survey.keys_wait = self.size > self.tables and self.use != KeyUse.remove
        while self.upload is not None and survey.stripes * self.size < kStripedStores:
            survey.stripes *= 2

        cdef size_t at_shards = self.size * sizeof(KeyStore)
        cdef size_t at_tallies = at_shards + self.tables * sizeof(KeyShard)
        cdef bytearray packed = bytearray(at_tallies + survey.stripes * sums.size() * 8)
        cdef char* base = packed
        self._read_ledgers()
        memcpy(base, self.stores.data(), at_shards)
        for s in range(self.tables):
            (<KeyShard*>(base + at_shards))[s] = self.stores[s].shard
        if self.upload is not None:
            uploaded = self.upload(packed)
            base = <char*>address(uploaded)
        survey.stores, survey.tallies = <KeyStore*>base, <unsigned long long*>(base + at_tallies)

        survey.use, survey.batch = self.use, batch_of(batch)
        self.items = self._run(&survey, <KeyShard*>(base + at_shards))
        self.change.items, self.change.lists = survey.items, survey.lists
        self.change.item_count = survey.batch.keys.count << survey.keys_wait
        for batch in held:
            survey.use, survey.batch, survey.keys_wait = KeyUse.hold, batch_of(batch), False
            self._run(&survey, <KeyShard*>(base + at_shards))

        cdef int64_t* tallies = <int64_t*>survey.tallies
        if self.upload is not None:
            on_host = uploaded[at_tallies:].cpu()
            tallies = <int64_t*>address(on_host)
        for stripe in range(survey.stripes):
            for counter in range(<Py_ssize_t>sums.size()):
                sums[counter] += tallies[stripe * sums.size() + counter]
        for s in range(self.size):
            self._report(s, &sums[s * native.kCounters])
        if self.ranks > 1:
            self._take_memory(True)

    def own_reports(self):
        cdef Py_ssize_t s
        cdef vector[int64_t] words = vector[int64_t](self.size * kReportWords)
        for s in range(self.size):
            memcpy(&words[s * kReportWords], self._own(s), sizeof(Report))
        return words

    def hear(self, list reports):
        """Takes each word of `own_reports` by rank. Returns the tables that a rank must tell of."""
        cdef Py_ssize_t s, word, rank
        cdef int64_t number
        untold = set()
        for s in range(self.size):
            for word in range(kReportWords):
                for rank, number in enumerate(reports[s * kReportWords + word]):
                    memcpy(<char*>&self.reports[s * self.ranks + rank] + 8 * word, &number, 8)
            for rank in range(self.ranks):
                if s < self.tables and self.reports[s * self.ranks + rank].untold:
                    untold.add(s)
        return sorted(untold)

    def settle(self):
        """All ranks decide the same. Returns whether any has yet to `take_memory`."""
        cdef vector[int64_t] asked = vector[int64_t](self.ranks)
        cdef vector[int64_t] evictable = asked, added = asked, evicted = asked
        cdef Py_ssize_t s, rank
        cdef int64_t dropped, first = 0
        cdef bint lacking = False
        cdef Report* report
        cdef vector[Py_ssize_t] table_of = vector[Py_ssize_t](self.size)
        for s in range(self.size):
            for rank in range(self.ranks):
                report = &self.reports[s * self.ranks + rank]
                asked[rank], evictable[rank] = report.to_add, report.count - report.spared
            if s < self.tables:
                self._share_room(s, asked, evictable, added, evicted)
                if self.stores[s].waiting >= 0:
                    table_of[self.stores[s].waiting] = s
            for rank in range(self.ranks):
                report = &self.reports[s * self.ranks + rank]
                dropped = report.to_drop
                if s >= self.tables:  # a key that found no room goes on waiting
                    dropped = min(dropped, self.reports[table_of[s] * self.ranks + rank].to_add)
                    added[rank] = min(asked[rank], self._ledger(s).capacity - report.spared)
                    evicted[rank] = max(
                        0, report.count - dropped + added[rank] - self._ledger(s).capacity
                    )
                if rank == self.rank:
                    self.stores[s].first_added = first
                    self.stores[s].first_dropped = first + report.to_add
                    first += report.to_add + report.to_drop
                    self._plan(s, added[rank], dropped, evicted[rank])
                self.counts_after[s * self.ranks + rank] = (
                    report.count + added[rank] - dropped - evicted[rank]
                )
                lacking |= evicted[rank] > report.provided
                report.to_add = added[rank]
        return lacking

    def plan_exactly(self, items, int64_t dropped):
        """In place of a survey, for one store: the slots to drop, and then the keys to add."""
        cdef KeyLedger ledger = self.ledgers[0]
        cdef int64_t added = len(items) - dropped
        self.size = 1
        self.items, self.change.items = items, <int64_t*>address(items)
        self.stores[0].first_added = dropped
        self._plan(0, added, dropped, 0)
        self.counts_after = ledger.counts_by_rank
        self.counts_after[self.rank] = ledger.count + added - dropped
        self.outcomes[0].drops, self.outcomes[0].uses_since_aging = dropped, ledger.uses_since_aging
        ledger.spared_from = 0
        self.take_memory()

    def take_memory(self):
        self._take_memory(False)

    def apply(self, blank):
        """New rows are zeros in the column `blank`. Ctrl-C comes before it all or after."""
        cdef KeyLedger ledger
        cdef Py_ssize_t s
        cdef Call call
        self._add_up()
        if self.change.gaps.total + self.change.added.total + self.change.aged.total == 0:
            self._write_ledgers()
        else:
            keep = self._pack(blank)
            self.change.keys = <int64_t*>address_or_null(self.logged)
            call = begin(self.backend)
            call.execution.workspace = <byte*>address(self.workspace)
            call.execution.workspace_bytes = self.workspace.numel()
            with self.backend.writing():
                try:
                    while call.pending():
                        with nogil:
                            call.needed = self._keying().change_keys(self.change, call.execution)
                except BackendError:
                    for ledger in self.ledgers:
                        ledger.damaged = True
                    raise
                self._write_ledgers()
        self._notify(blank)

    cdef inline Keying* _keying(self) noexcept nogil:
        return <Keying*>self.backend.native

    cdef inline KeyLedger _ledger(self, Py_ssize_t s):
        return <KeyLedger>self.ledgers[s]

    cdef inline Report* _own(self, Py_ssize_t s) noexcept:
        return &self.reports[s * self.ranks + self.rank]

    cdef inline bint _has_changed(self, Py_ssize_t s) noexcept:
        cdef Outcome* outcome = &self.outcomes[s]
        return outcome.inserts + outcome.evictions + outcome.drops + self.stores[s].added > 0

    cdef _read_ledgers(self):
        cdef KeyLedger ledger
        cdef KeyStore* store
        cdef Py_ssize_t s
        for s in range(self.size):
            ledger, store = self._ledger(s), &self.stores[s]
            store.shard.index = ledger.store.shard.index
            store.keys, store.usage = ledger.store.keys, ledger.store.usage
            store.count, store.clock, store.seed = ledger.count, ledger.clock, ledger.seed
            store.spared_from, store.admit_after = ledger.spared_from, ledger.admit_after
            store.by_uses = ledger.by_uses
            if ledger.padding is not None:
                store.shard.has_padding, store.shard.padding = 1, ledger.padding

    cdef _run(self, native.KeySurvey* survey, const KeyShard* shards):
        """Returns the memory of the items and their lists."""
        cdef native.KeyFinding finding
        cdef int64_t count = survey.batch.keys.count << survey.keys_wait
        if survey.batch.keys.count >= kMostKeys:
            raise InvalidValueError("a rank takes fewer than 2^30 keys in a call; pass fewer")
        items = self.backend.allocate(12 * count)
        survey.items = <int64_t*>address(items)
        survey.lists = <uint32_t*>(survey.items + count)
        finding.shards, finding.batch, finding.slots = shards, survey.batch, survey.items
        cdef Call call = begin(self.backend)
        with nogil:
            self._keying().find_keys(finding, call.execution)
        while call.pending():
            with nogil:
                call.needed = self._keying().survey_keys(survey[0], call.execution)
        return items

    cdef _report(self, Py_ssize_t s, const int64_t* tally):
        cdef KeyLedger ledger = self._ledger(s)
        cdef Report* own = self._own(s)
        cdef int64_t most = ledger.count + tally[<int>native.kToAdd], held = 0, guess, count
        ledger.spared = min(ledger.count, max(0, ledger.spared + tally[<int>native.kSpared]))
        own.count, own.spared = ledger.count, ledger.spared
        own.to_add, own.to_drop = tally[<int>native.kToAdd], tally[<int>native.kToDrop]
        own.uses, own.too_rare = tally[<int>native.kUses], tally[<int>native.kTooRare]
        if ledger.capacity > 0 and self.use != KeyUse.remove:
            for count in ledger.counts_by_rank:
                held += count
            # The others' new keys are not known yet, but a hash gives each about as many.
            guess = 2 * <int64_t>own.to_add + 64
            if s >= self.tables:
                guess = max(0, most - ledger.capacity)
            elif held + self.ranks * guess <= ledger.capacity:
                guess = 0
            own.provided = min(guess, ledger.count - ledger.spared)
            most = min(most, ledger.capacity)
        ledger.wanted = most
        if most > ledger.room and not ledger.defers:
            ledger.reserve(most)
        own.untold = ledger.untold or most > ledger.room

    cdef _share_room(
        self, Py_ssize_t s, vector[int64_t]& asked, vector[int64_t]& evictable,
        vector[int64_t]& added, vector[int64_t]& evicted,
    ):
        """Ranks insert in proportion to their new keys, and evict to those that they can spare."""
        cdef KeyLedger ledger = self._ledger(s)
        cdef Outcome* outcome = &self.outcomes[s]
        cdef int64_t held = 0, room = ledger.capacity, uses = 0
        cdef Py_ssize_t rank
        cdef Report* report
        for rank in range(self.ranks):
            report = &self.reports[s * self.ranks + rank]
            held, room, uses = held + report.count, room - report.spared, uses + report.uses
            outcome.inserts += report.to_add
            outcome.drops += report.to_drop
            outcome.too_rare += report.too_rare
        outcome.uses_since_aging = ledger.uses_since_aging
        if ledger.capacity > 0 and self.use != KeyUse.remove:
            if room < 0:
                raise InvalidValueError(
                    f"{ledger.capacity - room} keys await their gradients' step, which a capacity "
                    f"of {ledger.capacity} cannot hold"
                )
            if outcome.inserts > room and self.use == KeyUse.write:
                raise InvalidValueError(
                    f"{outcome.inserts} keys are new, but a capacity of {ledger.capacity} has room "
                    f"for {room} beside those in use; nothing was written"
                )
            outcome.without_room = max(0, outcome.inserts - room)
            outcome.inserts -= outcome.without_room
            outcome.evictions = max(0, held + outcome.inserts - ledger.capacity)
            if outcome.without_room > 0 and ledger.without_room == 0:
                self.outgrown = ledger.capacity
            if ledger.by_uses:
                self._plan_aging(s, uses)
        self.refuses |= outcome.too_rare + outcome.without_room > 0
        self.changes |= self._has_changed(s)
        share(outcome.inserts, asked, added)
        share(outcome.evictions, evictable, evicted)

    cdef _plan_aging(self, Py_ssize_t s, int64_t uses):
        cdef KeyLedger ledger = self._ledger(s)
        cdef Outcome* outcome = &self.outcomes[s]
        cdef int64_t period = kUsesInAPeriod * max(min(ledger.capacity, 1LL << 56), kLeastAged)
        cdef int64_t length = period // kAgingShare
        cdef int64_t before = min(ledger.uses_since_aging, period - 1) - (period - length)
        cdef int64_t after = min(before + uses, length)
        outcome.uses_since_aging = 0 if after == length else ledger.uses_since_aging + uses
        if after > 0:
            self.stores[s].first_aged = <int64_t>(ledger.count * (max(before, 0) / <double>length))
            outcome.aged = <int64_t>(ledger.count * (after / <double>length))
            outcome.aged -= self.stores[s].first_aged

    cdef _plan(self, Py_ssize_t s, int64_t added, int64_t dropped, int64_t evicted):
        """A sample holds enough keys that are not spared, wherever those lie."""
        cdef KeyLedger ledger = self._ledger(s)
        cdef KeyStore* store = &self.stores[s]
        cdef int64_t sampled = 0, count = ledger.count
        store.added, store.dropped, store.evicted = added, dropped, evicted
        if evicted > 0:
            sampled = min(kLeastSampled + kSampledForEach * evicted, count)
            sampled = min(count, sampled * count // (count - ledger.spared))
            sampled = max(sampled, ledger.spared + evicted)
            store.sample_step = (<uint64_t>count << 32) // sampled
            store.sample_start = native.mix(ledger.clock) % count
        self.outcomes[s].sampled = sampled

    cdef vector[int64_t] _add_up(self) except *:
        """Returns where each store begins in each of the change's spans."""
        cdef StoreSpans* spans[5]
        cdef int64_t counts[5]
        cdef vector[int64_t] firsts = vector[int64_t](5 * (self.size + 1))
        cdef Py_ssize_t s, kind, at
        cdef KeyStore* store
        self._list_spans(spans)
        for s in range(self.size):
            store = &self.stores[s]
            counts[0], counts[1] = self.outcomes[s].aged, self.outcomes[s].sampled
            counts[2], counts[3] = store.added, store.dropped + store.evicted
            counts[4] = max(0, counts[3] - store.added)
            for kind in range(5):
                at = kind * (self.size + 1) + s
                firsts[at + 1] = firsts[at] + counts[kind]
        for kind in range(5):
            spans[kind].stores = self.size
            spans[kind].total = firsts[kind * (self.size + 1) + self.size]
        return firsts

    cdef void _list_spans(self, StoreSpans** spans) noexcept:
        spans[0], spans[1], spans[2] = &self.change.aged, &self.change.sampled, &self.change.added
        spans[3], spans[4] = &self.change.gaps, &self.change.tails

    cdef _take_memory(self, bint for_the_most):
        """For the change that was settled, or before that for the most that it may come to."""
        cdef Execution nothing_lent
        cdef Py_ssize_t s
        cdef bint followed = False
        for s in range(self.size):
            followed |= self._ledger(s).followed
            if for_the_most:
                self._plan(s, self._own(s).to_add, self._own(s).to_drop, self._own(s).provided)
        cdef size_t spans = self._add_up().size()
        if for_the_most:
            self.change.tails.total = self.change.gaps.total
            for s in range(self.size):
                self.stores[s].added = 0
        elif self.change.gaps.total + self.change.added.total + self.change.aged.total == 0:
            return
        self.workspace = None  # first, so that it makes room
        self.workspace = self.backend.allocate(self._keying().change_keys(self.change, nothing_lent))
        if self.upload is not None:  # since other ranks count on `apply`
            columns = sum([len(self._ledger(s).column_owners) for s in range(self.size)])
            packed = self.size * sizeof(KeyStore) + 8 * spans
            self.packed = self.backend.allocate(packed + columns * sizeof(KeyColumn))
        if followed:
            self.logged = self.backend.allocate(8 * (self.change.gaps.total + self.change.added.total))

    cdef _pack(self, blank):
        """Puts the stores, their spans and their columns on the device. Returns what must live."""
        cdef vector[int64_t] firsts = self._add_up()
        cdef vector[KeyColumn] columns
        cdef StoreSpans* spans[5]
        cdef Py_ssize_t s, c
        keep = []
        self._read_ledgers()
        for s in range(self.size):
            self.stores[s].first_column = columns.size()
            for c, weak in enumerate(self._ledger(s).column_owners):
                if (owner := weak()) is not None:
                    keep.append(owner)
                    columns.push_back(self._ledger(s).columns[c])
                    if owner is blank:
                        columns.back().deviation = columns.back().pattern = 0
            self.stores[s].columns = columns.size() - self.stores[s].first_column
        cdef size_t at_firsts = self.size * sizeof(KeyStore)
        cdef size_t at_columns = at_firsts + 8 * firsts.size()
        cdef bytearray packed = bytearray(at_columns + columns.size() * sizeof(KeyColumn))
        cdef char* base = packed
        memcpy(base, self.stores.data(), at_firsts)
        memcpy(base + at_firsts, firsts.data(), 8 * firsts.size())
        memcpy(base + at_columns, columns.data(), columns.size() * sizeof(KeyColumn))
        keep.append(packed)
        if self.upload is not None:
            keep.append(self.upload(packed, self.packed))
            base = <char*>address(keep[-1])
        self.change.stores, self.change.columns = <KeyStore*>base, <KeyColumn*>(base + at_columns)
        self._list_spans(spans)
        for s in range(5):
            spans[s].firsts = <int64_t*>(base + at_firsts) + s * (self.size + 1)
        return keep

    cdef _write_ledgers(self):
        cdef KeyLedger ledger
        cdef Outcome* outcome
        cdef Py_ssize_t s, rank
        for s in range(self.size):
            ledger, outcome = self._ledger(s), &self.outcomes[s]
            for rank in range(self.ranks):
                ledger.counts_by_rank[rank] = self.counts_after[s * self.ranks + rank]
            ledger.count = ledger.counts_by_rank[self.rank]
            ledger.spared += self.stores[s].added
            ledger.uses_since_aging = outcome.uses_since_aging
            ledger.inserts += outcome.inserts
            ledger.evictions += outcome.evictions
            ledger.too_rare += outcome.too_rare
            ledger.without_room += outcome.without_room
            ledger.changes += self._has_changed(s)
            ledger.moves += outcome.evictions + outcome.drops > 0
            ledger.damaged = ledger.followed and self._has_changed(s)  # until its followers know

    cdef _notify(self, blank):
        cdef KeyLedger ledger
        cdef KeyStore* store
        cdef int64_t gap = 0, added = self.change.gaps.total
        cdef Py_ssize_t s
        for s in range(self.tables):
            ledger, store = self._ledger(s), &self.stores[s]
            if ledger.watched and self._has_changed(s):
                gaps = slice(gap, gap + store.dropped + store.evicted)
                ledger.changed(self.logged, gaps, slice(added, added + store.added), blank)
                ledger.damaged = False
            gap, added = gap + store.dropped + store.evicted, added + store.added
