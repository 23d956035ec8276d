"""The distinct ids of a collective call, and how many of them go to each rank."""

from collections.abc import Sequence

import torch

from wholestore.bindings import rows as native
from wholestore.bindings.constants import SUMMARY_FIRST_OWNER
from wholestore.exchange.owners import Owners

BAD_STACKED_IDS = 2**62  # from here on, for which a GPU has deferred the id that the user gave


class Route:
    """Numbers a call's distinct ids: those of other ranks in rank order, then this rank's own.

    routing.hpp describes the arrays. The counts reach the host only with `read_counts`. Without
    `keeps_own`, this rank sends its own ids to itself like any others.
    """

    distinct: int
    sent: list[int]  # to each rank
    remote: int  # their sum
    counted = False  # until those three are known

    def __init__(
        self, owners: Owners, ids: torch.Tensor, skips: int = 0, keeps_own: bool = True
    ) -> None:
        self.owners, self.ids, self.keeps_own = owners, ids, keeps_own
        empty, count = owners.runtime.empty, ids.numel()
        self.shard_rows = empty((count,), torch.int64)
        self.slots = empty(ids.shape, torch.int32)
        self.order = empty((count,), torch.int32)
        self.starts = empty((count + 1,), torch.int32)
        self.summary = empty((SUMMARY_FIRST_OWNER + owners.job.size,), torch.int64)
        native.route(
            owners.runtime.backend,
            owners.view,
            owners.partition.rows,
            owners.own if keeps_own else (0, 0),
            ids,
            skips,
            self.shard_rows,
            self.slots,
            self.order,
            self.starts,
            self.summary,
        )

    @property
    def own_rows(self) -> torch.Tensor:
        return self.shard_rows[self.remote : self.distinct]


def read_counts(routes: Sequence[Route]) -> None:
    """Raises for a bad id. On a GPU, this is an exchange's one wait."""
    if len(routes) > 1:
        summaries = torch.stack([route.summary for route in routes]).tolist()
    else:
        summaries = [route.summary.tolist() for route in routes]
    for route, (distinct, has_bad_id, bad_id, *sent) in zip(routes, summaries, strict=True):
        if has_bad_id:
            if bad_id >= BAD_STACKED_IDS:
                route.owners.runtime.backend.raise_deferred()
            native.raise_bad_id(bad_id, route.owners.partition.rows)
        if route.keeps_own:
            sent[route.owners.job.rank] = 0
        route.distinct, route.sent, route.remote, route.counted = distinct, sent, sum(sent), True
