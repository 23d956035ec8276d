"""Training in a CUDA graph, against the same iterations without one."""

import gc
import weakref

import pytest
import torch

import wholestore as ws
from support import simulator
from support.values import assert_same, everything, random_ids, random_rows
from wholestore.table.front.whole_tensor import table_of

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.ranks(1)]

ROWS, BAGS = 30, 4


class Training:
    """Two tables of different widths, of which one rounds by its step count, alone and packed."""

    def __init__(self, comm, make_optimizer):
        self.tables = [
            ws.from_tensor(comm, random_rows(ROWS, width).to(dtype), memory_location="cuda")
            for width, dtype in [(4, torch.float32), (6, torch.bfloat16)]
        ]
        self.modules = [ws.Embedding(self.tables[0]), ws.EmbeddingBag(self.tables[1], mode="mean")]
        greatest = ws.EmbeddingBag(self.modules[0].weight, mode="max")
        self.packed = ws.EmbeddingCollection({"a": greatest, "b": self.modules[1]})
        self.offsets = torch.arange(BAGS + 1, device=comm.device) * 3
        self.optimizer = make_optimizer(self.modules)
        self.ids = torch.zeros(BAGS, 3, dtype=torch.int64, device=comm.device)

    def backward(self):
        results = [module(self.ids) for module in self.modules]
        results.append(self.packed(self.ids.view(-1), self.offsets))
        sum(result.float().square().sum() for result in results).backward()

    def iteration(self):
        self.backward()
        self.optimizer.step()

    def draw(self, seed):
        self.ids.copy_(random_ids(ROWS, self.ids.numel(), seed).view_as(self.ids))

    def captured(self, work):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph

    def counts(self):
        return [state["step"] for state in self.optimizer.state_dict()["state"].values()]


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda modules: ws.optim.AdamW(modules, lr=0.1),
        lambda modules: ws.optim.SGD(modules, lr=0.1, momentum=0.5),
        lambda modules: ws.optim.Adagrad(
            [{"params": modules[0]}, {"params": modules[1], "lr_decay": 0.3}], lr=0.1
        ),
    ],
    ids=["AdamW", "momentum", "groups"],
)
def test_replays_follow_a_scheduler_and_count_the_steps(comm, make_optimizer):
    def train(captures):
        run = Training(comm, make_optimizer)
        cycles = not isinstance(run.optimizer, ws.optim.Adagrad)  # the momentum, or Adam's beta
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            run.optimizer, 0.2, total_steps=9, cycle_momentum=cycles
        )
        for step in range(7):
            run.draw(step)
            if step == 1 and captures:
                graph = run.captured(run.iteration)
            if step in (0, 4) or not captures:  # such as a last, smaller batch
                run.iteration()
            else:
                graph.replay()
            scheduler.step()
        assert run.counts() == [7, 7]
        return [everything(table) for table in run.tables]

    for found, expected in zip(train(True), train(False), strict=True):
        assert_same(found, expected)


def test_replays_follow_a_loaded_state_and_a_tensors_rate(comm):
    def train(captures):
        rate = torch.tensor(0.25, device=comm.device)
        run = Training(comm, lambda modules: ws.optim.Adam(modules, lr=rate))
        run.iteration()
        replay = run.captured(run.iteration).replay if captures else run.iteration
        saved = run.optimizer.state_dict()
        for state in saved["state"].values():
            state["step"] = 5
        run.optimizer.load_state_dict(saved)
        for step in range(2):
            run.draw(step)
            rate.mul_(0.5)
            replay()
        assert run.counts() == [7, 7]
        return everything(run.tables[0])

    assert_same(train(True), train(False))


def test_a_cache_does_not_hide_what_replays_write(comm):
    table = ws.from_tensor(comm, torch.zeros(ROWS, 2), cache_policy=ws.CachePolicy(rows=16))
    embedding, ids = ws.Embedding(table), torch.arange(3, device=comm.device)
    optimizer = ws.optim.SGD(embedding, lr=1)
    embedding(ids).sum().backward()
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        embedding(ids).sum().backward()
        optimizer.step()
    for step in (2, 3):
        graph.replay()
        assert table[ids].eq(-step).all()


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_graph_of_backward_alone_is_refused_at_the_step(comm, zeroes):
    run = Training(comm, ws.optim.SGD)
    run.iteration()
    run.captured(run.backward).replay()
    if zeroes:
        run.optimizer.zero_grad()
    with pytest.raises(ws.InvalidValueError, match="without their step"):
        run.optimizer.step()
    run.iteration()
    assert run.counts() == [2, 2]


def test_torchs_optimizers_refuse_a_captured_backward(comm):
    run = Training(comm, lambda modules: torch.optim.SGD([module.weight for module in modules[:1]]))
    run.iteration()
    run.captured(run.backward).replay()
    with pytest.raises(ws.InvalidValueError, match="CUDA graph's replays"):
        run.optimizer.step()


def test_what_a_replay_could_not_repeat_is_refused(comm):
    run = Training(comm, lambda modules: ws.optim.SGD(modules, lr=0.1))
    (group,) = run.optimizer.param_groups

    def refused(work, why):
        def attempt():
            run.ids.add_(0)  # torch warns of an empty graph
            with pytest.raises(ws.InvalidValueError, match=why):
                work()

        run.captured(attempt)

    refused(run.optimizer.step, "take one step before")
    run.iteration()
    run.backward()
    refused(run.optimizer.step, "gradients of a captured backward")
    refused(lambda: group.update(lr=0.2), "between the replays")
    run.optimizer.zero_grad()
    run.captured(run.iteration)
    with pytest.raises(ws.InvalidValueError, match="another rule"):
        group["momentum"] = 0.9
    with pytest.raises(ws.InvalidValueError, match="lr must be"):
        group["lr"] = -1
    assert (group["momentum"], group["lr"]) == (0, 0.1)


@pytest.mark.backends("simulated")
def test_a_lone_ranks_iteration_never_waits(comm):
    run = Training(comm, lambda modules: ws.optim.Adam(modules, lr=0.1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    run.iteration()
    with simulator.counting() as counts:
        run.optimizer.zero_grad()
        run.iteration()
        scheduler.step()
    assert counts.host_waits == 0


@pytest.mark.parametrize("change", ["resized", "closed"])
def test_a_replay_raises_once_its_tables_memory_has_gone(comm, change, tmp_path):
    run = Training(comm, lambda modules: ws.optim.Adam(modules, lr=0.1))
    (table, other), flat = run.tables, run.ids.view(-1)
    uses = [
        run.iteration,
        lambda: table.gather(run.ids),
        lambda: table.scatter(flat.new_ones(1, 4).float(), flat[:1], assume_unique=True),
        torch.no_grad()(lambda: run.packed(flat, run.offsets)),
    ]
    for use in uses:
        use()
    graphs, unrelated = list(map(run.captured, uses)), run.captured(lambda: other.gather(flat))
    ws.save(tmp_path, {"tables": run.packed, "optimizer": run.optimizer})
    ws.load(tmp_path, {"tables": run.packed, "optimizer": run.optimizer})
    for graph in graphs:
        graph.replay()
    table.resize(ROWS + 5) if change == "resized" else table.close()
    for graph in graphs:
        with pytest.raises(ws.InvalidValueError, match=f"has been {change}; capture a new one"):
            graph.replay()
    unrelated.replay()
    graphs[1].reset()
    with torch.cuda.graph(graphs[1]):
        rows = other.gather(flat)
    run.draw(1)
    graphs[1].replay()
    assert_same(rows, other.gather(flat))


def test_a_graph_keeps_its_table_alive(comm):
    table = ws.from_tensor(comm, random_rows(ROWS, 4), memory_location="cuda")
    ids, alive = torch.arange(ROWS, device=comm.device), weakref.ref(table_of(table, "table"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = table.gather(ids)
    del table
    comm.barrier()
    graph.replay()
    assert_same(rows, random_rows(ROWS, 4))
    del graph
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "clip",
    [ws.optim.clip_grad_norm_, torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_],
    ids=["ours", "norm", "value"],
)
def test_clipping_in_a_capture_is_refused_by_name(comm, clip):
    run = Training(comm, lambda modules: ws.optim.SGD(modules, lr=0.1))
    run.iteration()

    def attempt():
        run.backward()
        with pytest.raises(ws.InvalidValueError, match="cannot capture clipping"):
            clip(list(run.packed.parameters()), 0.1)

    run.captured(attempt)
