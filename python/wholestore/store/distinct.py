"""The rows of a call's ids where the processor can read them, with no copy for each id."""

import torch

from wholestore.device.cpu import Runtime
from wholestore.exchange.keys import numbered
from wholestore.exchange.owners import Owners
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.rows import Rows
from wholestore.store.source import Plan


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


def distinct_keys(runtime: Runtime, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each key once, and each key's place among those."""
    firsts = numbered(runtime, keys)
    positions = (firsts == torch.arange(len(keys), device=keys.device)).nonzero()[:, 0]
    places = torch.empty_like(firsts)
    places[positions] = torch.arange(len(positions), device=keys.device)
    return keys[positions], Rows.of(runtime, places).take(firsts)
