"""`topk`, against scoring every row in plain torch."""

import pytest
import torch

import wholestore as ws
from support.values import generator, random_rows
from wholestore.table.front import scoring, search

METRICS = ["dot", "cosine", "l2"]


def plain_topk(full, queries, k, metric="dot", exclude=()):
    rows, asked = full.double()[None], queries.double()[:, None]
    if metric == "cosine":
        rows, asked = (v / v.norm(dim=2, keepdim=True).clamp(min=1e-12) for v in (rows, asked))
    scores = (-((rows - asked) ** 2) if metric == "l2" else rows * asked).sum(2).float()
    for query, ids in enumerate(exclude):
        scores[query, [id for id in map(int, ids) if id >= 0]] = -torch.inf
    scores, ids = (part[:, :k] for part in scores.sort(dim=1, descending=True, stable=True))
    return -scores if metric == "l2" else scores, ids.masked_fill(scores == -torch.inf, -1)


def check(table, full, queries, k, metric="dot", exclude=None):
    scores, ids = table.topk(queries, k, metric=metric, exclude=exclude)
    expected = plain_topk(full, queries, k, metric, () if exclude is None else exclude)
    assert ids.tolist() == expected[1].tolist()
    torch.testing.assert_close(scores.cpu(), expected[0], rtol=2e-7, atol=1e-12)


@pytest.mark.ranks(3)
def test_each_rank_gets_the_best_rows_for_its_own_queries(comm, place):
    full, queries = random_rows(700, 12), random_rows(5 * comm.rank, 12, seed=1 + comm.rank)
    table = ws.from_tensor(comm, full, **place.options)
    seen = [plain_topk(full, queries, 9)[1][query, query % 3 :: 2] for query in range(len(queries))]
    for metric in METRICS:
        check(table, full, queries, 7, metric)
        check(table, full, queries, 7, metric, seen)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["normal", "repeated", "zeros", "far", "tiny", "huge", "integers"])
def test_blocks_and_rounds_change_nothing_and_ties_go_to_the_lower_id(comm, metric, kind):
    full, queries = random_rows(400, 6), random_rows(23 + comm.rank, 6, seed=1 + comm.rank)
    full, queries = {
        "normal": (full, queries),
        "repeated": (full[:5].repeat(80, 1), torch.cat([full[:5], queries])),
        "zeros": (full * (torch.arange(400) % 100 == 99)[:, None], queries),
        "far": (full / 64 + 1000, queries / 64 + 1000),  # float32 products cannot tell these apart
        "tiny": (full * 1e-24, queries * 1e10),
        "huge": (full * 1e25, queries * 1e-10) if metric != "l2" else (full * 1e18, queries),
        "integers": (full.mul(2).to(torch.int8), queries.mul(2).int()),
    }[kind]
    if (kind, metric) == ("integers", "cosine"):  # exact zeros would come out as rounding errors
        full, queries = full.abs(), queries.abs()
    exclude = torch.randint(-100, 400, (len(queries), 150), generator=generator(comm.rank))
    table = ws.from_tensor(comm, full)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "_BLOCK_NUMBERS", {"cpu": 500, "cuda": 500})
        patch.setattr(scoring, "_QUERIES_AT_A_TIME", 7)
        patch.setattr(search, "_ROUND_BYTES", 6000)
        check(table, full, queries, 8, metric, exclude)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_scores_are_exact_whatever_the_dtype_and_torchs_settings(comm, dtype):
    full, queries = random_rows(3000, 64).to(dtype), random_rows(20, 64, seed=1).to(dtype)
    table, precision = ws.from_tensor(comm, full), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(comm.device.type, torch.bfloat16):
            check(table, full, queries.requires_grad_(), 10)
    finally:
        torch.set_float32_matmul_precision(precision)


def test_ordinary_rows_need_no_second_pass(comm):
    full, queries = random_rows(5000, 64), random_rows(50, 64, seed=1)
    table = ws.from_tensor(comm, full)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(scoring.ShardScorer, "_score_all")
        for metric in METRICS:
            check(table, full, queries, 20, metric)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("first_pass", ["cpu", "portable", "cuda"])
def test_each_first_pass_finds_the_best_rows_by_itself(comm, first_pass):
    """Widths and counts lie around those of the core's vectors, tiles and panels."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(scoring.ShardScorer, "_score_all")
        if first_pass == "portable":
            patch.setenv("WHOLESTORE_PORTABLE", "1")
        else:
            patch.setitem(scoring._FIRST_PASSES, "cpu", scoring._FIRST_PASSES[first_pass])
        try:
            torch.set_num_threads(3)
            for rows, width, count in [(5003, 3, 4), (2016, 59, 1), (1001, 16, 2), (2016, 35, 33)]:
                full, queries = random_rows(rows, width), random_rows(count, width, seed=1)
                full[-1] = queries[-1]
                table = ws.from_tensor(comm, full)
                for metric in METRICS:
                    seen = plain_topk(full, queries, 60, metric)[1][:, 1::2]
                    check(table, full, queries, 20, metric, seen)
        finally:
            torch.set_num_threads(threads)


@pytest.mark.ranks(3)
def test_too_few_rows_are_padded_and_a_rank_may_own_none(comm):
    full = torch.tensor([[1.0], [3.0], [2.0], [3.0]])
    table = ws.from_tensor(comm, full, partition=[3, 0, 1])
    scores, ids = table.topk([[1], [2]], 4, exclude=[[], [3, 0, 3]])
    assert ids.tolist() == [[1, 3, 2, 0], [1, 2, -1, -1]]
    assert scores.tolist() == [[3, 3, 2, 1], [6, 4, -torch.inf, -torch.inf]]
    scores, ids = table.topk([[2.5]], 3, metric="l2", exclude=[[1, 2]])
    assert (ids.tolist(), scores.tolist()) == ([[3, 0, -1]], [[0.25, 2.25, torch.inf]])
    assert table.topk([], 2)[1].shape == (0, 2)


@pytest.mark.parametrize(
    ("wrong", "error", "text"),
    [
        (
            {"queries": torch.ones(2, 5)},
            ValueError,
            r"rank 1: queries must have the shape \(n, 3\)",
        ),
        ({"queries": torch.ones(3)}, ValueError, r"not \(3,\)"),
        ({"queries": [[0, 0, 0], [0, torch.nan, 0]]}, ValueError, "query 1 holds NaN"),
        ({"queries": torch.ones(2, 3) * 1j}, TypeError, "complex"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"k": 2**31}, ValueError, "k must be at most 2147483646"),
        ({"k": 3}, ws.MismatchError, "k=2.*k=3"),
        ({"metric": "l1"}, ValueError, "metric"),
        ({"exclude": [[1]]}, ValueError, "for each of the 2 queries"),
        ({"exclude": [1, 2]}, ValueError, "for each of the 2 queries"),
        ({"exclude": torch.tensor([1, 2])}, ValueError, "for each of the 2 queries"),
        ({"exclude": [[1], [10]]}, IndexError, "id 10 is out of range"),
        ({"exclude": torch.ones(2, 10, dtype=torch.bool)}, TypeError, "mask"),
    ],
)
@pytest.mark.ranks(2)
def test_a_mistake_on_one_rank_raises_on_all(comm, wrong, error, text):
    full = random_rows(10, 3)
    table, right = ws.from_tensor(comm, full), {"queries": torch.ones(2, 3), "k": 2}
    with pytest.raises(error, match=text):
        table.topk(**(right | wrong if comm.rank == 1 else right))
    check(table, full, **right)


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_row_that_is_not_finite_is_named(comm, value, queries):
    full = random_rows(100, 16)
    full[77, 1] = value
    with pytest.raises(ws.InvalidValueError, match="row 77 holds NaN or an infinity"):
        ws.from_tensor(comm, full).topk(torch.ones(queries, 16), 1)
    with pytest.raises(ws.InvalidValueError, match="table of vectors"):
        ws.from_tensor(comm, full[:, 0]).topk(torch.ones(1), 1)
