"""Random operations on a keyed table, against a dict. Gradients and written rows are exact."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import wholestore as ws
from support.forked import ForkedRanks
from support.ranks import device_for
from support.values import awkward_keys

WIDTH, SEED, MOMENTUM = 2, 5, 0.5
KEYS = awkward_keys(24).tolist()
ZEROS = torch.zeros(WIDTH)

keys_by_rank = st.lists(st.lists(st.sampled_from(KEYS), max_size=5), min_size=3, max_size=3)


def start(backend, location, options):
    """Returns each key's first row, from a table of its own."""
    comm = ws.init(device=device_for(backend), timeout=30)
    fresh = ws.create_keyed_tensor(comm, location, torch.float32, WIDTH, seed=SEED)
    table = ws.create_keyed_tensor(comm, location, torch.float32, WIDTH, seed=SEED, **options)
    embedding = ws.Embedding(table)
    optimizer = ws.optim.SGD(embedding, lr=1, momentum=MOMENTUM, reduce="sum")
    comm.state.update(table=table, embedding=embedding, optimizer=optimizer)
    return ws.Embedding(fresh)(KEYS).detach().cpu()


def on_rank(action):
    comm = ws.init()
    return action(comm, **comm.state)


def values_for(keys, salt):
    return (torch.arange(len(keys) * WIDTH).view(-1, WIDTH) + salt) % 17 - 8.0


def observe(comm, table, embedding, optimizer):
    (state,) = optimizer.state.values()
    stats = table.stats()
    rows = [t.local().tolist() for t in (table, state["momentum_buffer"])]
    return table.local_keys().tolist(), *rows, (len(table), stats.inserts, stats.evictions)


class Entry:
    def __init__(self, row):
        self.row, self.momentum, self.last_use, self.uses = row, ZEROS, 0, 0


class Keyed(RuleBasedStateMachine):
    def __init__(self, ranks, size, backend, folder):
        super().__init__()
        self.ranks, self.size, self.backend, self.folder = ranks, size, backend, folder
        self.entries, self.owners, self.seen, self.gradients = {}, {}, Counter(), {}
        self.clock = self.inserts = self.evictions = 0
        self.step_began = self.saved = None
        self.seen_in_step = set()

    def run(self, action):
        return self.ranks.run(on_rank, action, limit=60)

    @initialize(
        capacity=st.sampled_from([8, None, 14, 2]),
        evict=st.sampled_from(["lru", "lfu"]),
        admit_after=st.sampled_from([1, 1, 2]),
        on_gpu=st.booleans(),
    )
    def create(self, on_gpu, **options):
        location = "cuda" if on_gpu and self.backend != "cpu" else "cpu"
        first_rows = self.ranks.run(start, self.backend, location, options, limit=60)[0]
        self.first_rows = dict(zip(KEYS, first_rows, strict=True))
        vars(self).update(options)

    def row(self, key):
        return self.entries[key].row if key in self.entries else ZEROS

    def use(self, keys, trains):
        """Returns the new keys, the keys that may be evicted, and how many new ones fit."""
        self.clock += 1
        spared_from = self.step_began or self.clock
        self.step_began = spared_from if trains else self.step_began
        for key in keys & self.entries.keys():
            self.entries[key].last_use = self.clock
            self.entries[key].uses += 1
        new = keys - self.entries.keys()
        if trains:
            self.seen.update(new - self.seen_in_step)
            self.seen_in_step |= new
            new = {key for key in new if self.seen[key] >= self.admit_after}
        free = {key for key, entry in self.entries.items() if entry.last_use < spared_from}
        room = (self.capacity or len(KEYS)) - len(self.entries) + len(free)
        return new, free, min(len(new), room)

    def insert(self, new, free, fitting, row_of):
        """Takes over the table's choice of keys, having checked it against the policy."""
        held = {key for keys, *_ in self.run(observe) for key in keys}
        inserted, evicted = held - self.entries.keys(), self.entries.keys() - held
        assert inserted <= new
        assert len(inserted) == fitting
        assert evicted <= free
        assert len(held) == min(self.capacity or len(KEYS), len(self.entries) + fitting)

        def score(key):
            entry = self.entries[key]
            return (entry.last_use, entry.uses)[:: 1 if self.evict == "lru" else -1]

        for key in evicted:
            rivals = [other for other in free - evicted if self.owners[other] == self.owners[key]]
            assert all(score(key) <= score(other) for other in rivals)
        for key in evicted:
            del self.entries[key]
        for key in inserted:
            self.entries[key] = entry = Entry(row_of(key))
            entry.last_use, entry.uses, self.seen[key] = self.clock, 1, 0
            self.seen_in_step.discard(key)
        self.inserts += len(inserted)
        self.evictions += len(evicted)

    @rule(keys=keys_by_rank)
    def read(self, keys):
        def read(comm, table, embedding, **_):
            with torch.no_grad():
                rows = embedding(keys[comm.rank])
            return rows.tolist(), table.contains(keys[comm.rank]).tolist()

        for own, (rows, held) in zip(keys, self.run(read), strict=False):
            assert rows == [self.row(key).tolist() for key in own]
            assert held == [key in self.entries for key in own]

    @rule(keys=keys_by_rank, salt=st.integers(0, 16), then_step=st.booleans())
    def look_up_for_training(self, keys, salt, then_step):
        keys = keys[: self.size]

        def look_up(comm, embedding, **_):
            with warnings.catch_warnings(action="ignore"):  # of a capacity that is too small
                rows = embedding(keys[comm.rank])
            rows.backward(values_for(keys[comm.rank], salt).to(rows.device))
            return rows.tolist()

        found = self.run(look_up)
        self.insert(*self.use({k for own in keys for k in own}, True), self.first_rows.get)
        assert found == [[self.row(key).tolist() for key in own] for own in keys]
        for own in keys:
            for key, gradient in zip(own, values_for(own, salt), strict=True):
                self.gradients[key] = self.gradients.get(key, 0) + gradient
        if then_step:
            self.step()

    @precondition(lambda self: self.step_began)
    @rule()
    def step(self):
        self.run(lambda comm, optimizer, **_: optimizer.step())
        for key in self.gradients.keys() & self.entries.keys():
            entry = self.entries[key]
            entry.momentum = MOMENTUM * entry.momentum + self.gradients[key]
            entry.row = entry.row - entry.momentum
        self.gradients, self.step_began, self.seen_in_step = {}, None, set()

    @rule(keys=keys_by_rank, salt=st.integers(0, 16), adds=st.booleans())
    def write(self, keys, salt, adds):
        keys = keys[: self.size]

        def write(comm, table, **_):
            own = keys[comm.rank]
            try:
                (table.scatter_add if adds else table.scatter)(values_for(own, salt), own)
            except ws.InvalidValueError as error:
                return str(error)

        errors = self.run(write)
        new, free, fitting = self.use({k for own in keys for k in own}, False)
        if fitting < len(new):
            assert all("nothing was written" in error for error in errors)
            return
        assert errors == [None] * self.size
        self.insert(new, free, fitting, lambda key: ZEROS)
        for own in keys:
            sums = {}
            for key, value in zip(own, values_for(own, salt), strict=True):
                sums[key] = sums.get(key, 0) * adds + value
            for key, value in sums.items():
                self.entries[key].row = self.entries[key].row * adds + value

    @rule(keys=keys_by_rank)
    def remove(self, keys):
        self.run(lambda comm, table, **_: table.remove(keys[comm.rank]))
        for key in (key for own in keys[: self.size] for key in own):
            self.entries.pop(key, None)

    @precondition(lambda self: self.entries and not self.step_began)
    @rule()
    def save(self):
        folder = self.folder
        self.run(
            lambda comm, table, embedding, optimizer: ws.save(
                folder, {"t": table, "o": optimizer}, incremental=True
            )
        )
        self.saved = copy.deepcopy((self.entries, self.seen, self.clock))

    @precondition(lambda self: self.saved and not self.step_began)
    @rule()
    def load(self):
        folder = self.folder
        self.run(
            lambda comm, table, embedding, optimizer: ws.load(folder, {"o": optimizer, "t": table})
        )
        self.entries, self.seen, self.clock = copy.deepcopy(self.saved)

    @invariant()
    def holds_what_the_dict_does(self):
        if not hasattr(self, "first_rows"):
            return
        held = []
        for rank, (keys, rows, momenta, counts) in enumerate(self.run(observe)):
            held += keys
            assert all(self.owners.setdefault(key, rank) == rank for key in keys)
            assert counts == (len(self.entries), self.inserts, self.evictions)
            for key, row, momentum in zip(keys, rows, momenta, strict=True):
                assert row == pytest.approx(self.entries[key].row.tolist(), abs=1e-4)
                assert momentum == self.entries[key].momentum.tolist()
                self.entries[key].row = torch.tensor(row)  # sums may round in another order
        assert sorted(held) == sorted(self.entries)


@pytest.mark.parametrize(("backend", "size"), [("cpu", 1), ("cpu", 3), ("emulated", 2)])
def test_random_operations_match_a_dict(backend, size, tmp_path):
    quick = settings(
        max_examples=6, stateful_step_count=30, derandomize=True, deadline=None, database=None
    )
    with ForkedRanks(size) as ranks:
        run_state_machine_as_test(lambda: Keyed(ranks, size, backend, tmp_path), settings=quick)
