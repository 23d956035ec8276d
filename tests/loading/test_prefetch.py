import itertools
import threading
import time

import pytest
import torch
import torch.distributed as dist

import wholestore as ws
from support.graphs import skewed_edges
from support.ranks import gathered
from support.values import everything
from wholestore.table.front.whole_tensor import table_of


def make_loader(comm, place, seeds=40, source=None, **options):
    graph = ws.Graph.from_edges(comm, *skewed_edges(400, 3000), num_nodes=400, **place.options)
    x = source or ws.from_tensor(comm, torch.arange(400.0), **place.options)
    options = {"global_batch_size": 2, "features": {"x": x}, **options}
    return ws.NodeLoader(ws.NeighborSampler(graph, [3]), range(seeds), seed=0, **options), x


def on_each_gather(table, action):
    source = table_of(table, "table").source
    read = source.read

    def watched(*arguments):
        action()
        return read(*arguments)

    source.read = watched


def test_features_equal_node_ids_beside_other_collectives(comm, place):
    loader, x = make_loader(comm, place, seeds=400)
    other, delays = ws.from_tensor(comm, torch.arange(400), **place.options), itertools.count()
    on_each_gather(x, lambda: time.sleep(0.002 * (next(delays) % 7 == comm.rank)))
    for step, batch in enumerate(loader):
        if comm.device.type == "cuda":
            torch.cuda._sleep(10**6)  # a slow model, which reads the batch late
        assert batch.x.equal(batch.n_id.float())
        if step % 10 == 0:
            dist.all_reduce(total := torch.ones(1, device=comm.device), group=comm.group)
            assert total.item() == comm.size
            assert other[batch.n_id].equal(batch.n_id)
    assert step == 199


def test_later_batches_load_while_the_caller_has_one(comm, place):
    loader, x = make_loader(comm, place, prefetch=3)
    loaded = threading.Semaphore(0)
    on_each_gather(x, loaded.release)
    next(batches := iter(loader))
    assert all(loaded.acquire(timeout=30) for _ in range(4))
    assert not loaded.acquire(timeout=0.02)
    assert len(list(batches)) == 19


def test_a_loader_goes_on_after_a_break_and_an_exception(comm, place):
    loader, x = make_loader(comm, place)
    plain, _ = make_loader(comm, place, prefetch=0)
    for _ in loader:
        break
    with pytest.raises(ZeroDivisionError):
        [1 / (2 - step) for step, _ in enumerate(loader)]
    comm.barrier()
    plain.epoch = 2
    assert all(a.n_id.equal(b.n_id) and a.x.equal(b.x) for a, b in zip(loader, plain, strict=True))
    next(unfinished := iter(loader))
    x.close()
    with pytest.raises(ws.ClosedError):
        list(unfinished)
    ws.finalize()
    assert [thread for thread in threading.enumerate() if "wholestore" in thread.name] == []
    with pytest.raises(ws.ClosedError):
        list(loader)


@pytest.mark.ranks(2)
@pytest.mark.backends("cpu")
def test_ranks_may_break_at_different_steps(comm, place):
    loader, _ = make_loader(comm, place)
    for _ in range(3):
        assert len(list(itertools.islice(loader, 3 + comm.rank))) == 3 + comm.rank
    assert sum(batch.x.equal(batch.n_id.float()) for batch in loader) == 20


def test_an_embedding_is_looked_up_when_its_batch_is_yielded(comm, place):
    embedding = ws.Embedding(ws.create_tensor(comm, *place, torch.float32, [400, 1]))
    loader, _ = make_loader(comm, place, seeds=12, source=embedding)
    optimizer = ws.optim.SGD([embedding], lr=1)
    for batch in loader:
        assert batch.x.cpu().equal(everything(embedding.weight)[batch.n_id.cpu()])
        batch.x.sum().backward()
        optimizer.step()
    assert (everything(embedding.weight)[:12] < 0).all()


def test_embeddings_that_share_an_exchange_train_as_torchs_do(comm, place):
    class Doubled(ws.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    def table(*shape):
        return ws.from_tensor(comm, torch.ones(400, *shape), **place.options)

    learned = {name: ws.Embedding(table(width)) for width, name in enumerate("abc", 1)}
    learned |= {"padded": ws.Embedding(table(2), padding_idx=0), "doubled": Doubled(table(2))}
    learned["c"].register_forward_hook(lambda module, ids, rows: 3 * rows)
    whole = ws.Embedding(ws.from_tensor(comm, torch.arange(400), **place.options))
    loader, _ = make_loader(comm, place, seeds=2, features={**learned, "whole": whole})
    optimizer, (batch,) = ws.optim.SGD(learned.values(), lr=1, reduce="sum"), loader
    sum(batch[name].sum() for name in learned).backward()
    optimizer.step()
    assert batch.whole.equal(batch.n_id)
    uses = torch.cat(gathered(comm, batch.n_id.cpu())).bincount(minlength=400)[:, None]
    assert uses[0] > 0
    factors = {"c": 3, "doubled": 2, "padded": torch.arange(400)[:, None] > 0}
    for name, embedding in learned.items():
        assert everything(embedding.weight).eq(1 - factors.get(name, 1) * uses).all()


@pytest.mark.parametrize("write", ["scatter", "step", "view"])
def test_a_batch_shows_the_writes_since_it_was_loaded(comm, place, write):
    x = ws.create_tensor(comm, *place, torch.float32, [400, 64])
    loader, _ = make_loader(comm, place, seeds=24, features={"x": x})
    embedding, writes = ws.Embedding(x), 0
    optimizer = ws.optim.SGD([embedding], lr=1)
    for step, batch in enumerate(loader):
        assert batch.x.eq(writes).all()
        if step not in (0, 4, 5, 6):
            continue
        writes += 1
        if write == "step":
            embedding(range(400)).sum().neg().backward()
            optimizer.step()
        elif write == "scatter" and (x.collective or comm.size == 1):
            x[:] = writes
        else:
            comm.barrier()
            if write == "view":
                x.local().fill_(writes)
            elif comm.rank == 0:
                x[:] = writes
            comm.barrier()


@pytest.mark.backends("cpu")
def test_a_table_is_read_ahead_unless_it_keeps_changing(comm, place):
    loader, x = make_loader(comm, place)
    readers = []
    on_each_gather(x, lambda: readers.append(threading.current_thread().name))

    def reads_with(each_step):
        readers.clear()
        for _ in loader:
            each_step()
        return readers.count("wholestore"), len(readers) - readers.count("wholestore")

    assert reads_with(lambda: None) == (20, 0)
    assert reads_with(comm.barrier) == (3, 19)
    x.freeze()
    assert reads_with(comm.barrier) == (20, 0)


@pytest.mark.parametrize("of_labels", ["chunked", "distributed"])
@pytest.mark.parametrize("of_graph", ["chunked", "distributed"])
def test_a_batch_shows_a_write_to_its_labels_within_the_epoch(comm, of_graph, of_labels):
    count = 6 * comm.size
    edges = torch.stack([torch.arange(count), torch.arange(count).roll(1)])
    labels = ws.from_tensor(comm, torch.zeros(count), memory_type=of_labels)
    sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, *edges, memory_type=of_graph), [1])
    options = {"labels": labels, "negatives": 0, "batch_size": 1, "shuffle": False, "exclude": None}
    seen = []
    for step, batch in enumerate(ws.LinkLoader(sampler, edges, **options), 1):
        seen += batch.edge_label.tolist()
        ids = torch.tensor([step % 6 * comm.size] * (comm.rank == 0), dtype=torch.int64)
        labels.scatter(torch.full((len(ids),), float(step)), ids)
    assert seen == [step * (comm.rank == 0) for step in range(6)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("argument", ["features", "labels"])
def test_another_communicators_collective_table_is_read_in_step_with_the_caller(comm, argument):
    nodes = torch.arange(12)
    table = ws.from_tensor(comm, nodes.float(), memory_type="distributed")
    given = {"features": {"x": table}} if argument == "features" else {"labels": table}
    readers = set()
    on_each_gather(table, lambda: readers.add(threading.current_thread()))
    with comm.split(comm.rank) as alone:
        edges = torch.stack([nodes, nodes.roll(1)])
        sampler = ws.NeighborSampler(ws.Graph.from_edges(alone, *edges), [1])
        for batch in ws.LinkLoader(sampler, edges, negatives=0, batch_size=2, **given):
            assert readers == {threading.current_thread()}
            if argument == "features":
                assert batch.x.equal(batch.n_id.float())
            else:
                assert batch.edge_label.equal(batch.input_id.float())
            comm.barrier()
