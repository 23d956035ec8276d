"""Each query's best rows of one shard, which is read a block at a time.

A float32 pass makes a shortlist, which is scored in float64. Where rounding could have kept a
better row off it, as among many equal rows, the whole shard is scored in float64. Scores are then
rounded to float32, so they do not depend on how blocks fall, and equal rows tie.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from wholestore.bindings.shortlists import fill_shortlists
from wholestore.errors import InvalidValueError
from wholestore.table.ids.ids import Listing
from wholestore.table.table import Table

METRICS = ("dot", "cosine", "l2")  # in the order of the core's

_BLOCK_NUMBERS = {"cpu": 2**22, "cuda": 2**25}  # of scores at a time, and twice those of rows
_QUERIES_AT_A_TIME = 256
_SPARE_CANDIDATES = 16
_RUN = 32  # scores that are passed over together
_SMALLEST_NORM = 1e-12
_UNDERFLOW = 1e-18  # above any length or error that float32 loses for being too small
_FLOAT32 = torch.finfo(torch.float32)
_NONE = -torch.inf  # the score of no row, or of an excluded one

# Each block's first place, its rows, and its pairs of a query's number and an excluded place.
_Blocks = Iterator[tuple[int, torch.Tensor, torch.Tensor]]


class Found(NamedTuple):
    """A row for each query. A higher score is better, so "l2" has the squared distance negated."""

    scores: torch.Tensor
    ids: torch.Tensor

    def best(self, k: int) -> "Found":
        """Of equal scores, the one further left."""
        scores, places = self.scores.sort(dim=1, descending=True, stable=True)
        return Found(scores[:, :k], self.ids.gather(1, places[:, :k]))

    def beside(self, other: "Found") -> "Found":
        return Found(torch.cat([self.scores, other.scores], 1), torch.cat([self.ids, other.ids], 1))


class ShardScorer:
    """For the rows of a listing whose ids ascend."""

    def __init__(self, table: Table, metric: str, listing: Listing) -> None:
        self._table, self._listing, self._metric, self._count = table, listing, metric, listing.size
        self._device, (self._width,) = table.runtime.device, table.row.shape
        self._numbers = _BLOCK_NUMBERS[self._device.type]

    def search(self, queries: torch.Tensor, k: int, excluded: torch.Tensor) -> Found:
        """For float64 queries. Each row of `excluded` holds a query's number and an id."""
        result = self._nothing(len(queries), k)
        if self._count == 0:
            return result
        places = self._listing.places_of(excluded[:, 1].contiguous())
        excluded = torch.stack([excluded[:, 0], places], 1)[places >= 0]
        k = min(k, self._count)
        with torch.autocast(self._device.type, enabled=False):
            for first in range(0, len(queries), _QUERIES_AT_A_TIME):
                part = slice(first, first + _QUERIES_AT_A_TIME)
                pairs = excluded[(excluded[:, 0] >= first) & (excluded[:, 0] < part.stop)]
                pairs = pairs - pairs.new_tensor([first, 0])
                scores, rows = self._search(queries[part], k, pairs[pairs[:, 1].argsort()])
                result.scores[part, :k] = scores
                result.ids[part, :k] = torch.where(scores == _NONE, -1, self._listing.ids_at(rows))
        return result

    def _search(self, queries: torch.Tensor, k: int, excluded: torch.Tensor) -> Found:
        shortlist, ceilings = self._shortlist(queries, k + _SPARE_CANDIDATES + k // 8, excluded)
        found = self._rescore(queries, shortlist).best(k)
        certain = (found.scores[:, -1] > ceilings) | (ceilings == _NONE)
        doubtful = certain.logical_not_().nonzero()[:, 0]
        if len(doubtful):
            excluded = excluded[torch.isin(excluded[:, 0], doubtful)]
            excluded[:, 0] = torch.searchsorted(doubtful, excluded[:, 0].contiguous())
            exact = self._score_all(queries[doubtful], k, excluded)
            found.scores[doubtful], found.ids[doubtful] = exact
        return found

    def _shortlist(
        self, queries: torch.Tensor, size: int, excluded: torch.Tensor
    ) -> tuple[Found, torch.Tensor]:
        """The best by float32, and for each query a score that no other row exceeds, or NaN."""
        empty, first_pass = self._nothing(len(queries), size), _FIRST_PASSES[self._device.type]
        narrow = (_directions(queries) if self._metric == "cosine" else queries).float()
        blocks = self._blocks(len(queries), size, torch.float32, excluded)
        found, longest, coarseness = first_pass(empty, narrow, self._metric, blocks)
        longest = longest.double().clamp_(min=_UNDERFLOW)
        relative_error = coarseness + (self._width + 8) * _FLOAT32.eps
        lengths = torch.linalg.vector_norm(queries, dim=1)
        reach = (lengths + longest).square()
        magnitude = {"dot": lengths * longest, "cosine": 1, "l2": reach}[self._metric]
        ceilings = found.scores.amin(1) + relative_error * magnitude + _UNDERFLOW
        if self._metric == "l2":
            ceilings -= lengths.square()
        return found, ceilings.where(reach < _FLOAT32.max / 4, torch.nan)

    def _rescore(self, queries: torch.Tensor, shortlist: Found) -> Found:
        """The same rows in ascending order, with their exact scores."""
        ids, _ = shortlist.ids.masked_fill(shortlist.scores == _NONE, -1).sort(dim=1)
        scores = torch.empty_like(shortlist.scores)
        step = max(1, self._numbers // (ids.shape[1] * max(self._width, 1)))
        for part in (slice(first, first + step) for first in range(0, len(ids), step)):
            rows = self._table.take(self._listing.slots_at(ids[part].clamp(min=0)), torch.float64)
            scores[part] = self._exact(queries[part, None], rows)[:, 0]
        return Found(scores.masked_fill_(ids < 0, _NONE), ids)

    def _score_all(self, queries: torch.Tensor, k: int, excluded: torch.Tensor) -> Found:
        found = self._nothing(len(queries), k)
        for first, rows, pairs in self._blocks(len(queries), k, torch.float64, excluded):
            for row in rows.isfinite().all(1).logical_not_().nonzero()[:1, 0]:
                raise InvalidValueError(
                    f"row {int(self._listing.ids_at(first + row))} holds NaN or an infinity"
                )
            scores = self._exact(queries, rows)
            scores[pairs[:, 0], pairs[:, 1] - first] = _NONE
            places = _sort_keys(scores).topk(min(k, len(rows))).indices
            found = found.beside(Found(scores.gather(1, places), places + first)).best(k)
        return found

    def _exact(self, queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        if self._metric == "l2":  # by differences, which unlike products do not cancel
            scores = -(torch.cdist(queries, rows, compute_mode="donot_use_mm_for_euclid_dist") ** 2)
        elif self._metric == "cosine":
            scores = _directions(queries) @ _directions(rows).mT
        else:
            scores = queries @ rows.mT
        return scores.float().clamp_(_FLOAT32.min, _FLOAT32.max).add_(0)  # which makes -0 into 0

    def _blocks(
        self, queries: int, kept: int, dtype: torch.dtype, excluded: torch.Tensor
    ) -> _Blocks:
        step = math.ceil(max(kept, self._numbers // max(queries, 2 * self._width)) / _RUN) * _RUN
        firsts = torch.arange(0, self._count + step, step, device=self._device)
        bounds = torch.searchsorted(excluded[:, 1].contiguous(), firsts).tolist()
        for block, first in enumerate(range(0, self._count, step)):
            rows = self._table.span(self._listing, first, min(first + step, self._count), dtype)
            yield first, rows, excluded[bounds[block] : bounds[block + 1]]

    def _nothing(self, queries: int, size: int) -> Found:
        shape, device = (queries, size), self._device
        scores = torch.full(shape, _NONE, dtype=torch.float32, device=device)
        return Found(scores, torch.full(shape, -1, device=device))


class _FirstPass(NamedTuple):
    found: Found  # in any order
    longest: torch.Tensor  # the greatest norm of a row
    coarseness: float = 0  # a product's relative error beyond that of float32


def _first_pass_on_cpu(
    found: Found, queries: torch.Tensor, metric: str, blocks: _Blocks
) -> _FirstPass:
    """The core reads each row once. torch would read it again for its norm."""
    asked = queries.contiguous(), METRICS.index(metric), _SMALLEST_NORM
    longest = fill_shortlists(found.scores, found.ids, *asked, blocks, torch.get_num_threads())
    return _FirstPass(found, queries.new_full((), longest))


def _first_pass_on_gpu(
    found: Found, queries: torch.Tensor, metric: str, blocks: _Blocks
) -> _FirstPass:
    longest, size = queries.new_zeros(()), found.ids.shape[1]
    for first, rows, pairs in blocks:
        norms = torch.linalg.vector_norm(rows, dim=1)
        longest = torch.maximum(longest, norms.max())
        if metric == "l2":
            scores = torch.addmm(norms.square(), queries, rows.T, beta=-1, alpha=2)
        else:
            scores = queries @ rows.T
        if metric == "cosine":
            scores /= norms.clamp_(min=_SMALLEST_NORM)
        scores[pairs[:, 0], pairs[:, 1] - first] = _NONE
        scores, places = _leaders(scores, size)
        found = found.beside(Found(scores, places + first)).best(size)
    precision = torch.backends.cuda.matmul.fp32_precision
    return _FirstPass(found, longest, {"tf32": 2**-8, "bf16": 2**-5}.get(precision, 0))


_FIRST_PASSES = {"cpu": _first_pass_on_cpu, "cuda": _first_pass_on_gpu}


def _leaders(scores: torch.Tensor, size: int) -> Found:
    """Each query's `size` best scores, and their places."""
    if scores.shape[1] % _RUN != 0:
        return Found(*scores.topk(min(size, scores.shape[1]), sorted=False))
    # Maxima cost far less than `topk`, and a GPU reads interleaved runs far faster.
    members, count = torch.arange(_RUN, device=scores.device), scores.shape[1] // _RUN
    peaks = scores.view(len(scores), _RUN, count).amax(1)
    runs = peaks.topk(min(size, count), sorted=False).indices
    places = runs[:, :, None].add(members, alpha=count).flatten(1)
    leading, among = scores.gather(1, places).topk(min(size, places.shape[1]), sorted=False)
    return Found(leading, places.gather(1, among))


def _directions(vectors: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1, eps=_SMALLEST_NORM)


def _sort_keys(scores: torch.Tensor) -> torch.Tensor:
    """Integers that rise with the score, and among equal scores toward the first column."""
    bits = scores.view(torch.int32)
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (rising.long() << 32) - torch.arange(scores.shape[1], device=scores.device)
