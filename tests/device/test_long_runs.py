"""Frequent ids and hubs, which a GPU spreads over many threads."""

import numpy as np
import pytest
import torch

import wholestore as ws
from support.graphs import stars
from support.values import assert_same, generator, random_rows

pytestmark = pytest.mark.ranks(1)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 1), (torch.float32, 36), (torch.float32, 67), (torch.float16, 24)],
)
def test_a_frequent_id_is_added_in_the_order_of_the_call(comm, dtype, width):
    repeats = torch.tensor([63, 1, 64, 0, 65, 128, 2, 129, 300, 64])
    ids = torch.repeat_interleave(repeats)[torch.randperm(repeats.sum(), generator=generator(0))]
    start, values = (random_rows(n, width, seed=n).to(dtype) for n in (len(repeats), len(ids)))
    table = ws.from_tensor(comm, start, memory_location=comm.device.type)
    table.scatter_add(values, ids)
    expected = start.numpy().copy()
    np.add.at(expected, ids.numpy(), values.numpy())
    assert_same(table[:], torch.from_numpy(expected))


@pytest.mark.parametrize("degree", [256, 257, 1000, 9000])
def test_a_hub_draws_what_a_small_node_with_its_weights_does(comm, degree):
    """Whole stretches of its edges weigh nothing, and so do the first and the last."""
    weights, heavy = [1, 2, 3, 5, 8], torch.tensor([31, 32, 63, 200, degree - 40])

    def draw(weight):
        graph = ws.Graph.from_edges(comm, *stars(3, len(weight)), weight=weight.repeat(3))
        sampler = ws.NeighborSampler(graph, [200], replace=True, weighted=True)
        return sampler.one_hop(range(3)).neighbors.cpu() - 3

    of_hub = draw(torch.zeros(degree).index_put_((heavy,), torch.tensor(weights).float()))
    assert of_hub.equal(heavy[draw(torch.tensor(weights))])
    assert of_hub.unique().equal(heavy)
