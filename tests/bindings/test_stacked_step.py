"""The native calls of a step over many tables, against plain torch."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from wholestore.bindings import constants
from wholestore.bindings import rows as native
from wholestore.bindings.constants import ABSENT_ID, GRADIENT_CHUNK, Element, Rule
from wholestore.bindings.optimizer import GradientGroups, UpdatePlan, apply_updates
from wholestore.nn.optimizers.rule import TrainedTable, UpdateRule

pytestmark = pytest.mark.ranks(1)

ELEMENTS = {torch.float32: Element.F32, torch.float64: Element.F64}


def runtime_of(comm):
    return comm._job.runtime


def partition(comm, starts, even_share=0):
    return native.PartitionView(torch.tensor(starts, device=comm.device), even_share)


def update(comm, groups, shard_rows, tables):
    """Each table is its rows, its first row in the stack, its rule, and perhaps its squares."""
    targets = [
        TrainedTable(
            (as_table(rows), None, *map(as_table, squares or [None]), None, None), {"step": 0}, n
        )
        for n, (rows, _, _, *squares) in enumerate(tables)
    ]
    firsts, rules = ([table[field] for table in tables] for field in (1, 2))
    places = range(len(tables))
    step = (
        UpdatePlan(targets)
        .begin(rules)
        .prepare(groups, shard_rows, places, firsts, [1] * len(tables), {})
    )
    apply_updates(runtime_of(comm).backend, [step])


def as_table(rows):
    if rows is None:
        return None
    shards = SimpleNamespace(first=0, paged=False, own=SimpleNamespace(view=view_of(rows)))
    return SimpleNamespace(shards=shards, keyed=False, why_frozen=None, writes=0)


def grouped(comm, ids, table_rows, gradients, scale=1.0):
    """The groups and `shard_rows` of a route whose summary nobody reads."""
    backend, count = runtime_of(comm).backend, len(ids)
    shard_rows, summary = (
        torch.ones(size, dtype=torch.int64, device=comm.device)
        for size in (count, constants.SUMMARY_FIRST_OWNER + 1)
    )
    slots, order, starts = (
        torch.ones(size, dtype=torch.int32, device=comm.device)
        for size in (count, count, count + 1)
    )
    arrays = shard_rows, slots, order, starts, summary
    whole = partition(comm, [0, table_rows])
    ids = ids.to(comm.device)
    native.route(backend, whole, table_rows, (0, table_rows), ids, constants.SKIP_NEGATIVE, *arrays)
    rows = [part.to(comm.device, copy=True) for part in gradients]
    width = rows[0].shape[1]
    return GradientGroups(backend, order, starts, summary, rows, width, scale), shard_rows


def view_of(tensor):
    row_bytes = tensor.shape[1] * tensor.itemsize
    return native.TableView(
        len(tensor), row_bytes, ELEMENTS[tensor.dtype], tensor, tensor.data_ptr()
    )


def in_order(rows):
    return list(itertools.accumulate(rows))[-1]


def descend(comm, ids, weights):
    """One step of SGD on gradients of one. It raises what a GPU defers."""
    groups, shard_rows = grouped(comm, ids, len(weights), [torch.ones(len(ids), 2)])
    update(comm, groups, shard_rows, [(weights, 0, UpdateRule(Rule.SGD, 1))])
    runtime_of(comm).synchronize()
    runtime_of(comm).backend.raise_deferred()


def test_stacked_ids_are_owner_major(comm):
    torch.manual_seed(0)
    bounds = [[0, 4, 8, 10], [0, 0, 7, 7], [0, 1, 2, 30]]
    places = [
        (table, id)
        for rank in range(3)
        for table, starts in enumerate(bounds)
        for id in range(starts[rank], starts[rank + 1])
    ]
    stacked = {place: index for index, place in enumerate(places)}
    lookups, expected = [], []
    for index in range(130):
        table, starts = index % 3, bounds[index % 3]
        ids = torch.randint(
            -2, starts[-1], (index % 7,), dtype=(torch.int32, torch.int64)[index % 2]
        )
        shifts = [stacked.get((table, first), 0) - first for first in starts[:-1]]
        view = partition(comm, starts, 4 if table == 0 else 0)
        lookups.append((ids.to(comm.device), view, torch.tensor(shifts, device=comm.device)))
        expected += [stacked[table, id] if id >= 0 else -1 for id in ids.tolist()]
    out = torch.empty(len(expected), dtype=torch.int64, device=comm.device)
    native.stack_ids(runtime_of(comm).backend, lookups, out)
    assert out.tolist() == expected


def test_an_id_past_its_table_is_named_and_reaches_no_other_table(comm):
    ids, shifts = (torch.tensor(values, device=comm.device) for values in ([1, 5], [0]))
    out, weights = torch.zeros_like(ids), torch.zeros(20, 2, device=comm.device)

    def step():
        native.stack_ids(runtime_of(comm).backend, [(ids, partition(comm, [0, 5]), shifts)], out)
        descend(comm, out, weights)

    with pytest.raises(IndexError, match=r"id 5 .* 5 rows"):
        step()
    assert not weights.any()


def test_an_update_after_a_bad_id_changes_neither_rows_nor_caches(comm):
    ids, weights = torch.tensor([1, 12, 3]), torch.zeros(9, 2, device=comm.device)
    with pytest.raises(IndexError, match=r"id 12 .* 9 rows"):
        descend(comm, ids, weights)
    assert not weights.any()
    _, probed = grouped(comm, ids, 9, [torch.ones(3, 2)])
    assert probed.tolist() == [ABSENT_ID] * 3


@pytest.mark.parametrize(("width", "arrays"), [(1, 1), (8, 2), (6, 3), (1028, 300)])
def test_gradients_are_summed_in_chunks_and_then_the_chunks(comm, width, arrays):
    torch.manual_seed(width)
    chunk = GRADIENT_CHUNK
    counts = torch.tensor([5, 3, chunk - 1, chunk, 1, chunk + 1, 2 * chunk, 3 * chunk + 7, 2])
    ids = torch.arange(-1, len(counts) - 1).repeat_interleave(counts)[torch.randperm(counts.sum())]
    gradients = torch.randn(len(ids), width)
    groups, shard_rows = grouped(comm, ids, 8, gradients.tensor_split(arrays), scale=0.5)
    sums = torch.empty(8, width, device=comm.device)
    groups.sum(sums)
    expected = [in_order(map(in_order, gradients[ids == id].split(chunk))) for id in range(8)]
    assert torch.equal(sums.cpu(), torch.stack(expected) * 0.5)
    assert shard_rows.tolist() == [*range(8), *[ABSENT_ID] * (len(ids) - 8)]

    weights = torch.zeros_like(sums)
    update(comm, groups, shard_rows, [(weights, 0, UpdateRule(Rule.SGD, 1))])
    assert torch.equal(weights, -sums)


def test_thirty_thousand_arrays_are_summed(comm):
    ids = torch.arange(30_000) % 1000
    groups, _ = grouped(comm, ids, 1000, ids.float().view(-1, 1).split(1))
    sums = torch.empty(1000, 1, device=comm.device)
    groups.sum(sums)
    assert sums.flatten().tolist() == [30 * id for id in range(1000)]


def test_one_update_gives_each_table_its_own_rule(comm):
    torch.manual_seed(0)
    sizes = [index * 7 % 11 for index in range(80)]  # some tables are empty
    firsts = [0, *itertools.accumulate(sizes)]
    ids = torch.randint(firsts[-1], (500,))
    gradients = torch.randn(len(ids), 4)
    sums = torch.zeros(firsts[-1], 4).index_add_(0, ids, gradients).split(sizes)
    tables, checks = [], []
    for index, (size, total) in enumerate(zip(sizes, sums, strict=True)):
        dtype = torch.float64 if index in (50, 51, 60) else torch.float32
        weights = torch.zeros(size, 4, dtype=dtype, device=comm.device)
        rule, squares, expected = UpdateRule(Rule.SGD, index), None, -index * total
        if index % 3 == 0:
            squares = torch.zeros(size, 1, device=comm.device)
            rule = UpdateRule(Rule.ROWWISE_ADAGRAD, index, epsilon=1)
            expected /= total.square().mean(1, keepdim=True).sqrt() + 1
        if index % 10 == 9:  # left out of the call
            expected.zero_()
        else:
            tables.append((weights, firsts[index], rule, squares))
        checks.append((weights, expected))
    groups, shard_rows = grouped(comm, ids, firsts[-1], gradients.split(20))
    update(comm, groups, shard_rows, tables)
    for weights, expected in checks:
        torch.testing.assert_close(weights.cpu().float(), expected, atol=1e-4, rtol=1e-5)
    with pytest.raises(ValueError, match="must follow one another"):
        update(comm, groups, shard_rows, tables[::-1])
