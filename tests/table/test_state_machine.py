"""Random operations on three ranks, against a plain tensor. All values are exact in float32."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import wholestore as ws
from support.forked import ForkedRanks
from support.ranks import device_for, on_hosts

RANKS, ROWS, WIDTH = 3, 24, 3

id_lists = st.lists(st.integers(0, ROWS - 1), max_size=12)
ids_by_rank = st.lists(id_lists, min_size=RANKS, max_size=RANKS)
cache_rows = st.sampled_from([16, 3, 48, 0])
places = st.sampled_from(
    [
        ("distributed", "aab"),
        ("hierarchy", "aab"),
        ("hierarchy", "aba"),
        ("chunked", "aaa"),
        ("continuous", "aaa"),
    ]
)
writable = precondition(lambda machine: not machine.frozen)


def start(backend, memory_type, hosts, location, cuts, rows):
    ws.finalize()
    with on_hosts(hosts):
        comm = ws.init(device=device_for(backend), timeout=30)
    partition = torch.tensor([0, *sorted(cuts), ROWS]).diff().tolist()
    options = {"partition": partition, "cache_policy": ws.CachePolicy(rows=rows)}
    comm.state["table"] = ws.create_tensor(
        comm, memory_type, location, torch.float32, [ROWS, WIDTH], **options
    )


def on_rank(action):
    comm = ws.init()
    return action(comm, comm.state["table"])


def values_for(ids, salt):
    return (torch.arange(len(ids) * WIDTH).view(-1, WIDTH) + salt) % 17 - 8.0


def as_ids(ids):
    return torch.tensor(ids, dtype=torch.int64)


class Tables(RuleBasedStateMachine):
    def __init__(self, ranks, backend, folder):
        super().__init__()
        self.ranks, self.backend, self.folder = ranks, backend, folder
        self.plain, self.saved, self.frozen = torch.zeros(ROWS, WIDTH), None, False

    def run(self, action):
        return self.ranks.run(on_rank, action, limit=60)

    @initialize(
        place=places,
        on_gpu=st.booleans(),
        cuts=st.lists(st.integers(0, ROWS), min_size=2, max_size=2),
        rows=cache_rows,
    )
    def create(self, place, on_gpu, cuts, rows):
        location = "cuda" if on_gpu and self.backend != "cpu" else "cpu"
        self.ranks.run(start, self.backend, *place, location, cuts, rows, limit=60)
        self.mapped = place[1] == "aaa"

    @rule(ids=ids_by_rank, dtype=st.sampled_from([torch.float32, torch.float64]))
    def gather(self, ids, dtype):
        found = self.run(
            lambda comm, t: t.gather_async(ids[comm.rank], dtype=dtype).wait().tolist()
        )
        assert found == [self.plain[as_ids(own)].tolist() for own in ids]

    @rule()
    def gather_everything(self):
        assert self.run(lambda comm, t: t[:].tolist()) == [self.plain.tolist()] * RANKS

    @writable
    @rule(ids=ids_by_rank, salt=st.integers(0, 16), writer=st.integers(0, RANKS - 1))
    def scatter(self, ids, salt, writer):
        mapped = self.mapped
        ids = [own if rank == writer or not mapped else [] for rank, own in enumerate(ids)]

        def write(comm, table):
            table[ids[comm.rank]] = values_for(ids[comm.rank], salt + comm.rank)
            own_view = table[:].tolist()
            if mapped:
                comm.barrier()
            return own_view

        for rank, own in enumerate(ids):
            for row, value in zip(own, values_for(own, salt + rank), strict=True):
                self.plain[row] = value
        assert self.run(write)[writer] == self.plain.tolist()

    @writable
    @rule(ids=ids_by_rank, salt=st.integers(0, 16), as_step=st.booleans())
    def add(self, ids, salt, as_step):
        mapped = self.mapped

        def add(comm, table):
            own, values = ids[comm.rank], values_for(ids[comm.rank], salt)
            if as_step:
                embedding = ws.Embedding(table)
                optimizer = ws.optim.SGD(embedding, lr=0.5, reduce="sum")
                embedding(own).backward(-2 * values)
                optimizer.step()
            else:
                table.scatter_add(values, own, collective=True)
                if mapped:
                    comm.barrier()

        self.run(add)
        for own in ids:
            self.plain.index_add_(0, as_ids(own), values_for(own, salt))

    @writable
    @rule()
    def write_through_a_view(self):
        self.run(lambda comm, t: (t.local().add_(1).sum().item(), comm.barrier()))
        self.plain += 1

    @rule()
    def save(self):
        folder = self.folder
        self.run(lambda comm, t: ws.save(folder, {"t": t}))
        self.saved = self.plain.clone()

    @precondition(lambda self: self.saved is not None and not self.frozen)
    @rule()
    def load(self):
        folder = self.folder
        self.run(lambda comm, t: ws.load(folder, {"t": t}))
        self.plain = self.saved.clone()

    @rule(ids=ids_by_rank)
    def warm(self, ids):
        self.run(lambda comm, t: t.warm(ids[comm.rank]))

    @rule(rows=cache_rows)
    def change_the_cache(self, rows):
        self.run(lambda comm, t: t.set_cache_policy(ws.CachePolicy(rows=rows)))

    @precondition(lambda self: self.saved is not None and self.plain.any())
    @rule()
    def freeze(self):
        self.run(lambda comm, t: t.freeze())
        self.frozen = True

    @rule(bad=st.sampled_from([-1, ROWS]))
    def ask_for_a_bad_id(self, bad):
        def ask(comm, table):
            with pytest.raises(IndexError, match=f"id {bad} "):  # noqa: PT012
                table[[1, bad]]
                comm.barrier()  # where a GPU reports it

        self.run(ask)

    def teardown(self):
        if hasattr(self, "mapped"):
            self.gather_everything()


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_random_operations_match_a_plain_tensor(backend, tmp_path):
    quick = settings(
        max_examples=25, stateful_step_count=25, derandomize=True, deadline=None, database=None
    )
    with ForkedRanks(RANKS) as ranks:
        run_state_machine_as_test(lambda: Tables(ranks, backend, tmp_path), settings=quick)
