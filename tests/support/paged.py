"""An embedding on a `Disk` that holds a small part of it, beside the same one in memory."""

import torch

import wholestore as ws
from support.values import assert_same, random_ids
from wholestore.table.front.whole_tensor import table_of

ROWS, WIDTH = 1000, 12


def small_disk(folder, tables=1):
    """For 120 rows with Adam's state."""
    return ws.Disk(folder, memory=tables * 120 * (52 + 12 * WIDTH + 8))


def files_in(folder):
    return list(folder.rglob("*.run"))


def pages_of(thing):
    return table_of(getattr(thing, "weight", thing), "table").shards.pages


def counts_of(thing):
    return pages_of(thing).counts()


def await_prefetch(thing):
    pages_of(thing)._budget.reader.submit(int).result()


def embedding_at(comm, place, keyed=False, dtype=torch.float32, seed=5, **options):
    if keyed:
        return ws.Embedding(ws.create_keyed_tensor(comm, place, dtype, WIDTH, seed=seed, **options))
    return ws.create_embedding(comm, "auto", place, dtype, [ROWS, WIDTH], seed=seed, padding_idx=7)


def train(comm, embedding, optimizer, steps, ahead=0):
    """The gradients depend on the rows, and the ranks have different ids."""

    def ids(step):
        return random_ids(ROWS, 100 // comm.size + 10 * (comm.size > 1), 4 * step + comm.rank)

    for step in steps:
        if ahead:
            embedding.prefetch(ids(step + ahead))
        embedding(ids(step)).float().square().sum().backward()
        optimizer.step()


def everything_of(embedding, optimizer):
    tables = [value for state in optimizer.state.values() for value in state.values()]
    tables = [embedding.weight, *(table for table in tables if isinstance(table, ws.WholeTensor))]
    return [table.gather(torch.arange(ROWS)) for table in tables]


def assert_alike(found, expected):
    """For two pairs of an embedding and its optimizer."""
    for ours, theirs in zip(everything_of(*found), everything_of(*expected), strict=True):
        assert_same(ours, theirs)


class Twins:
    def __init__(
        self, comm, disk, keyed=False, dtype=torch.float32, optimizer=ws.optim.Adam, **options
    ):
        self.comm = comm
        self.embeddings = [embedding_at(comm, at, keyed, dtype, **options) for at in (disk, "cpu")]
        self.optimizers = [optimizer(embedding) for embedding in self.embeddings]
        self.on_disk, self.in_memory = self.embeddings
        self.pairs = list(zip(self.embeddings, self.optimizers, strict=True))

    @property
    def shards(self):
        return table_of(self.on_disk.weight, "weight").shards

    def train(self, steps, ahead=0):
        for pair in self.pairs:
            train(self.comm, *pair, steps, ahead)

    def hold_only(self, rows):
        """With however much state the optimizer has."""
        pages = self.shards.pages
        pages._budget.memory = rows * pages.frame_bytes
        pages._budget.divide_anew()

    def check(self):
        assert_alike(*self.pairs)

    def close(self):
        for state in self.optimizers[0].state.values():
            for table in state.values():
                getattr(table, "close", int)()
        self.on_disk.weight.close()
