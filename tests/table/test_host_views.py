"""No stream orders the host's use of a view with a GPU's writes, so our calls have to."""

import pytest
import torch

import wholestore as ws
from support import simulator


@pytest.mark.ranks(1)
@pytest.mark.backends("simulated")
@pytest.mark.parametrize("name", ["local", "view"])
@pytest.mark.parametrize("write", ["scatter", "scatter_add"])
def test_a_view_of_host_rows_shows_a_gpus_writes(comm, name, write):
    table = ws.create_tensor(comm, "continuous", "cpu", torch.float32, [100, 16])
    ids, ones = torch.arange(100, device=comm.device), torch.ones(100, 16, device=comm.device)
    with simulator.counting() as counts:
        getattr(table, write)(ones, ids)
    assert counts.host_waits == 0
    held = getattr(table, name)()
    with simulator.watching_the_host():
        assert held.sum() == 1600
    getattr(table, write)(ones, ids)
    with simulator.watching_the_host():
        assert held.sum() == 1600 * (2 if write == "scatter_add" else 1)
