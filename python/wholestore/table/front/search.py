"""Exact search over a table: every owner scores all ranks' queries, and the askers merge."""

import torch

from wholestore.checks import MAX_IDS, one_of, whole_number
from wholestore.comm.transport import Payload
from wholestore.comm.vote import Vote
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.memory.row_format import check_cast
from wholestore.table.front.arguments import ArrayLike, as_ids, as_tensor, check_ids
from wholestore.table.front.scoring import METRICS, Found, ShardScorer
from wholestore.table.table import Table

_ROUND_BYTES = 64 * 2**20  # of the queries and answers that a rank holds at a time, about


def topk(
    table: Table, queries: ArrayLike, k: int, metric: str, exclude: ArrayLike, collective: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`WholeTensor.topk` describes it."""
    job, runtime = table.job, table.runtime
    with (
        job.section("topk") if collective else table.gate,
        job.moving_keys("topk", table.keyed and not collective),
    ):
        with job.vote_if("topk", collective) as vote:
            if table.exchanges and not collective:
                raise InvalidValueError(
                    f"a rank cannot read a {table.placement.memory_type} table alone; search it "
                    "on every rank, without collective=False"
                )
            asked, metric = _check_queries(table, queries), one_of("metric", metric, METRICS)
            k = whole_number("k", k, 1, MAX_IDS)
            whole = not collective and job.size > 1
            scorer = ShardScorer(table, metric, table.ids.listing(whole, ascending=True))
            excluded = _excluded_pairs(table, exclude, len(asked))
            excluded = excluded[table.ids.may_exist(excluded[:, 1])]
            scores = runtime.empty((len(asked), k), torch.float32).fill_(-torch.inf)
            ids = runtime.empty((len(asked), k), torch.int64).fill_(-1)
            found = Found(scores[:, : table.count], ids[:, : table.count])
            if collective:
                vote.signature, most = f"{table.name}, {k=}, {metric}", vote.greatest(len(asked))
                excluded = excluded[table.ids.owners_of(excluded[:, 1].contiguous()).argsort()]
            else:
                wide = runtime.upload(asked, torch.float64)
                found.scores[:], found.ids[:] = scorer.search(wide, found.ids.shape[1], excluded)
        if collective and table.count:
            size = job.size * (16 * asked.shape[1] + 24 * found.ids.shape[1])
            for first in range(0, most.value[0], step := max(1, _ROUND_BYTES // size)):
                part = slice(first, first + step)
                result = Found(found.scores[part], found.ids[part])
                _search_round(table, scorer, asked, excluded, part, result)
    runtime.hand_back(queries, exclude)
    return scores.neg_().add_(0) if metric == "l2" else scores, ids


def _search_round(
    table: Table,
    scorer: ShardScorer,
    queries: torch.Tensor,
    excluded: torch.Tensor,
    part: slice,
    result: Found,
) -> None:
    """Fills `result` for that part of this rank's queries."""
    job, runtime, (count, k) = table.job, table.runtime, result.ids.shape
    own = [count] * job.size
    with job.vote("topk") as vote:
        copies = runtime.upload(queries[part], torch.float64).repeat(job.size, 1)
        pairs = excluded[(excluded[:, 0] >= part.start) & (excluded[:, 0] < part.stop)]
        pairs[:, 0] -= part.start
        owners = table.ids.owners_of(pairs[:, 1].contiguous())
        pair_counts = owners.bincount(minlength=job.size).tolist()
        query_arrivals, pair_arrivals = vote.send_counts(own), vote.send_counts(pair_counts)
    with job.vote("topk") as vote:
        asking = _payload(table, copies, own, query_arrivals.value)
        excluding = _payload(table, pairs, pair_counts, pair_arrivals.value)
    _transfer(table, vote, [asking, excluding])
    with job.vote("topk") as vote:
        sizes, pairs = (
            pairs.new_tensor([query_arrivals.value, pair_arrivals.value]),
            excluding.received,
        )
        pairs[:, 0] += (sizes[0].cumsum(0) - sizes[0]).repeat_interleave(sizes[1])
        found = scorer.search(asking.received, k, pairs)
        answers = [_payload(table, column, query_arrivals.value, own) for column in found]
    _transfer(table, vote, answers)
    with job.vote("topk"):
        scores, ids = (
            a.received.view(job.size, count, k).transpose(0, 1).flatten(1) for a in answers
        )
        ids, places = ids.sort(dim=1)  # so that of equal scores the lower id is further left
        result.scores[:], result.ids[:] = Found(scores.gather(1, places), ids).best(k)


def _payload(table: Table, rows: torch.Tensor, sent: list[int], arrivals: list[int]) -> Payload:
    received = table.runtime.empty((sum(arrivals), rows.shape[1]), rows.dtype)
    return Payload(rows, sent, received, arrivals, rows.shape[1] * rows.itemsize)


def _transfer(table: Table, vote: Vote, payloads: list[Payload]) -> None:
    with table.job.channel.committed(vote.operation):
        table.job.transport.start(vote.operation, payloads)()


def _check_queries(table: Table, given: ArrayLike) -> torch.Tensor:
    row, queries = table.row, as_tensor("queries", given, torch.float64)
    if len(row.shape) != 1:
        raise InvalidValueError(f"it takes a table of vectors, not of rows of shape {row.shape}")
    if row.dtype.is_complex or queries.is_complex():
        raise InvalidTypeError("complex numbers have no order; search a table of real ones")
    check_cast(row.dtype, torch.float64)
    if queries.shape == (0,):  # an empty list has no width to give
        queries = queries.view(0, *row.shape)
    if queries.shape[1:] != row.shape:
        raise InvalidValueError(
            f"queries must have the shape (n, {row.shape[0]}), not {tuple(queries.shape)}"
        )
    queries = table.runtime.upload(queries, torch.float32 if queries.itemsize < 4 else None)
    for query in queries.isfinite().all(1).logical_not_().nonzero()[:1, 0].tolist():
        raise InvalidValueError(f"query {query} holds NaN or an infinity")
    return queries


def _excluded_pairs(table: Table, exclude: ArrayLike, queries: int) -> torch.Tensor:
    """Rows of a query's number and an id."""
    runtime = table.runtime
    if exclude is None:
        return runtime.empty((0, 2), torch.int64)
    if isinstance(exclude, list | tuple):
        lists = [runtime.upload(check_ids(ids, "exclude"), torch.int64) for ids in exclude]
        valid, lengths = all(ids.dim() == 1 for ids in lists), [ids.numel() for ids in lists]
        ids = torch.cat([runtime.empty((0,), torch.int64), *(ids.flatten() for ids in lists)])
    else:
        ids = as_ids(exclude, runtime, "exclude").long()
        valid = ids.dim() == 2
        lengths = [ids.shape[1]] * len(ids) if valid else []
    if not valid or len(lengths) != queries:
        raise InvalidValueError(
            f"exclude must have a row or a list of ids for each of the {queries} queries"
        )
    numbers = torch.repeat_interleave(ids.new_tensor(lengths))
    return torch.stack([numbers, ids.flatten()], 1)
