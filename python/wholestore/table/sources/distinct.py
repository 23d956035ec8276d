"""The rows of a call's ids where the processor can read them, with no copy for each id."""

from typing import NamedTuple

import torch

from wholestore.exchange.owners import Owners
from wholestore.exchange.route import Route, read_counts
from wholestore.table.sources.source import Plan


class Distinct(NamedTuple):
    ids: torch.Tensor
    places: torch.Tensor  # among those, of each id of the call
    skips: int  # with which a source reads them


def distinct_ids(
    owners: Owners, ids: torch.Tensor, skips: int, plan: Plan | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each once, on a GPU followed by absent ones, and each id's place among them."""
    route = Route(owners.undivided, ids, skips, keeps_own=False)
    if ids.is_cpu:  # where the count costs no wait
        read_counts([route])
        return route.shard_rows[: route.distinct], route.slots
    if plan is not None:
        plan.checked.append(route)
    return route.shard_rows, route.slots
