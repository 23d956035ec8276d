"""What an iteration over many packed tables asks of two GPUs, beside one over a single table."""

import pytest
import torch

import wholestore as ws
from support import simulator
from support.values import random_ids, random_rows

pytestmark = [pytest.mark.backends("simulated"), pytest.mark.ranks(2)]

ROWS, BAGS, MANY = 64, 26, 26


def table(comm, kind, number, width):
    if kind == "keyed":
        options = {"capacity": 2 * ROWS}
        return ws.create_keyed_tensor(comm, "cuda", torch.float32, [width], **options)
    partition = [ROWS * (rank == number % 2) for rank in range(2)] if kind == "whole" else None
    memory_type = "chunked" if kind == "mapped" else "distributed"
    return ws.create_tensor(
        comm, memory_type, "cuda", torch.float32, [ROWS, width], partition=partition
    )


def iteration_counts(comm, kind, widths):
    """Of a lookup, backward and step, once the inboxes have their size."""
    bags = [ws.EmbeddingBag(table(comm, kind, *each), mode="sum") for each in enumerate(widths)]
    tables = ws.EmbeddingCollection({str(n): bag for n, bag in enumerate(bags)})
    optimizer = ws.optim.Adagrad(tables)
    ids = random_ids(ROWS, 2 * BAGS * len(widths), comm.rank).to(comm.device)
    offsets = torch.arange(0, len(ids) + 1, 2, device=comm.device)
    gradient = torch.ones(BAGS, sum(widths), device=comm.device)
    for _ in range(3):
        with simulator.counting() as counts:
            tables(ids, offsets).backward(gradient)
            optimizer.step()
    return counts


@pytest.mark.parametrize("kind", ["mapped", "distributed", "whole"])
def test_many_tables_ask_what_one_does(comm, kind):
    one, many, mixed = (
        iteration_counts(comm, kind, widths) for widths in ([4], [4] * MANY, [4, 8, 6] * 2)
    )
    assert many.launches + many.torch_operators <= 1.25 * (one.launches + one.torch_operators)
    for counts in (many, mixed):
        assert (counts.nccl_launches, counts.host_waits) == (one.nccl_launches, one.host_waits)


def test_what_nccl_sends_is_aligned(comm):
    class Watched:
        def __getattr__(self, name):
            return getattr(backend, name)

        def alltoall(self, received, sent, options):
            addresses.extend(part.data_ptr() for part in (*received, *sent) if len(part))
            return backend.alltoall(received, sent, options)

    full, addresses, transport = random_rows(ROWS, 3).half(), [], comm._job.transport
    table = ws.from_tensor(comm, full, memory_type="distributed", memory_location="cuda")
    whole = ws.from_tensor(comm, full, memory_type="distributed", partition=[ROWS, 0])
    backend = transport._group
    if isinstance(backend, torch.distributed.ProcessGroup):
        backend = backend._get_backend(comm.device)
    transport._group, ids = Watched(), torch.tensor([[1], [40], [2], [41], [3]])
    assert table[ids].cpu().equal(full[ids])
    assert ws.EmbeddingBag(whole, mode="sum")(ids).cpu().equal(full[ids[:, 0]])
    assert {address % 16 for address in addresses} == {0}
