"""What an iteration over keyed tables asks of two GPUs."""

import pytest
import torch

import wholestore as ws
from support import simulator
from wholestore.memory.row_format import RowFormat
from wholestore.table.codecs import Plain
from wholestore.table.front.keyed_tensor import build_keyed
from wholestore.table.ids.keys import KeyRules

pytestmark = [pytest.mark.backends("simulated"), pytest.mark.ranks(2)]


def iteration(comm, memory_type, widths):
    """Of full tables, each of which admits keys, evicts as many, and refuses others."""
    job, rules = comm._job, KeyRules(capacity=40, evict="lru", admit_after=2)
    rows = [Plain(RowFormat(torch.float32, (width,))) for width in widths]
    tables = [build_keyed(job, "test", memory_type, "cuda", row, rules, 0) for row in rows]
    bags = {f"t{n}": ws.EmbeddingBag(table, mode="sum") for n, table in enumerate(tables)}
    collection = ws.EmbeddingCollection(bags)
    optimizer = ws.optim.Adagrad(collection)
    offsets = torch.arange(20 * len(widths) + 1, device=comm.device)
    gradient = torch.ones(20, sum(widths), device=comm.device)
    for step in range(8):
        keys = (torch.arange(20, device=comm.device) + 10 * step).repeat(len(widths))
        with simulator.counting() as counts:
            collection(keys, offsets).backward(gradient)
            optimizer.step()
    assert tables[-1].stats().evictions == 30
    return counts


@pytest.mark.parametrize("memory_type", ["chunked", "distributed"])
def test_many_keyed_tables_cost_what_one_does(comm, memory_type):
    one, many, mixed = (
        iteration(comm, memory_type, widths) for widths in ([4], [4] * 26, [4, 8, 4])
    )
    assert many.launches + many.torch_operators <= 1.25 * (one.launches + one.torch_operators)
    assert one.nccl_launches == many.nccl_launches == mixed.nccl_launches
    assert one.host_waits == many.host_waits == mixed.host_waits <= 5
