"""The rows of a call's ids where the processor can read them, with no copy for each id."""

from collections.abc import Callable

import torch

from wholestore.exchange.keys import numbered
from wholestore.exchange.owners import Owners
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.rows import Rows
from wholestore.store.source import Plan
from wholestore.store.table import Table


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


def read_distinct_keys(
    table: Table, keys: torch.Tensor, read: Callable[[torch.Tensor, torch.Tensor], None]
) -> tuple[torch.Tensor, torch.Tensor]:
    """A buffer with the row of each distinct key, and each key's place in it."""
    firsts = numbered(table.runtime, keys)
    positions = (firsts == torch.arange(len(keys), device=keys.device)).nonzero()[:, 0]
    places = torch.empty_like(firsts)
    places[positions] = torch.arange(len(positions), device=keys.device)
    buffer = table.runtime.empty((len(positions), *table.row.shape), table.row.dtype)
    read(keys[positions], buffer)
    return buffer, Rows.of(table.runtime, places).take(firsts)
