"""Ranking each held-out link among all targets that its source has no link to."""

from collections.abc import Callable, Sequence

import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.training.scores import Scores
from wholestore.bindings.graph import draw_below, permute

MOST_CANDIDATES = 100_000
MOST_LINKS = 2**18
MOST_COMPARISONS = 2**30  # links times candidates
_TOP = 10
_SCORES_AT_ONCE = 2**21
_LOTS = 2**40


class Ranking:
    """Past the limits it takes a sample, which depends on neither the run's seed nor the ranks."""

    def __init__(
        self,
        comm: ws.Communicator,
        asked: torch.Tensor,
        known: Sequence[torch.Tensor],
        targets: int,
        of_one_type: bool,
    ) -> None:
        """Collective. Links are this rank's, as E x 2. A `known` one is not asked, and no rival."""
        self._comm, limit = comm, min(targets, MOST_CANDIDATES)
        share = min(1, min(MOST_LINKS, MOST_COMPARISONS // limit) / sum(from_all(comm, len(asked))))
        lots = asked[:, 0].clone(memory_format=torch.contiguous_format)
        draw_below(_LOTS, 0, 0, lots)
        asked = self._everyones(asked[lots < int(share * _LOTS)])
        drawn = torch.arange(limit)
        permute(targets, 0, 0, 0, drawn)
        self.sources = asked[:, 0].unique()
        self.candidates = torch.cat([drawn, asked[:, 1]]).unique()

        others = self._everyones(torch.cat([self._among_ours(links) for links in known]))
        if of_one_type:
            others = torch.cat([others, self._among_ours(self.sources[:, None].expand(-1, 2))])
        cells, filtered = self._cells(asked), self._cells(others)
        self._asked = cells[torch.isin(cells, filtered, invert=True)].to(comm.device)
        self._no_rivals = torch.cat([cells, filtered]).sort().values.to(comm.device)

        links = f"{len(self._asked):,} new links"
        links = f"all {links}" if share == 1 else f"a fixed sample of {links}"
        rivals = f"all {targets:,} candidates"
        if len(self.candidates) < targets:
            rivals = f"a fixed sample of {len(self.candidates):,} of the {targets:,} candidates"
        self.description = f"{links} against {rivals}, without the source's other links"

    def judge(self, score: Callable[[slice], torch.Tensor], scores: Scores) -> None:
        """`score` gives a new matrix of some of `sources` by all `candidates`."""
        comm, width = self._comm, len(self.candidates)
        step = max(1, _SCORES_AT_ONCE // width)
        for first in range(0, len(self.sources), step)[comm.rank :: comm.size]:
            matrix = score(slice(first, first + step))
            bounds = self._asked.new_tensor([first * width, (first + step) * width])
            asked, no_rivals = (
                cells[slice(*torch.searchsorted(cells, bounds).tolist())] - first * width
                for cells in (self._asked, self._no_rivals)
            )
            rows, own = asked // width, matrix.view(-1)[asked]
            matrix.view(-1)[no_rivals] = -torch.inf
            parts = zip(rows.split(step), own.split(step), strict=True)
            _add_ranks(rows, torch.cat([_ranks(matrix[r], its) for r, its in parts]), scores)

    def _everyones(self, own: torch.Tensor) -> torch.Tensor:
        return ws.from_local(self._comm, own)[:].cpu()

    def _among_ours(self, links: torch.Tensor) -> torch.Tensor:
        links = links[torch.isin(links[:, 0], self.sources)]
        return links[torch.isin(links[:, 1], self.candidates)]

    def _cells(self, links: torch.Tensor) -> torch.Tensor:
        """Their distinct places in the matrix of all sources and candidates, in rising order."""
        rows = torch.searchsorted(self.sources, links[:, 0].contiguous())
        columns = torch.searchsorted(self.candidates, links[:, 1].contiguous())
        return (rows * len(self.candidates) + columns).unique()  # type: ignore[no-any-return]


def _ranks(rivals: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """A tie counts half."""
    return 1 + ((rivals > own[:, None]).sum(1) + (rivals >= own[:, None]).sum(1)).double() / 2


def _add_ranks(rows: torch.Tensor, ranks: torch.Tensor, scores: Scores) -> None:
    """`rows` are the links' sources, in rising order. Recall and MAP are means over sources."""
    ranks, order = ranks.sort(stable=True)
    ranks = ranks[rows[order].argsort(stable=True)]
    first = torch.searchsorted(rows, rows)
    links = torch.searchsorted(rows, rows, right=True) - first
    better = torch.arange(len(rows), device=rows.device) - first  # of the source's own links
    places, sources = ranks + better, (better == 0).sum()
    found = (places <= _TOP).double()
    scores.add("mrr", (1 / ranks).sum(), len(ranks))
    scores.add("recall_at_10", (found / links).sum(), sources)
    scores.add("map_at_10", (found * (better + 1) / places / links.clamp(max=_TOP)).sum(), sources)
