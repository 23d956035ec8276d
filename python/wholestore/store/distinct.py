"""The rows of a call's ids where the processor can read them, with no copy for each id."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from wholestore.exchange.keys import numbered
from wholestore.exchange.owners import Owners
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.rows import ABSENT, Rows
from wholestore.store.codec import Quantized
from wholestore.store.decoded import MappedDecodedSource
from wholestore.store.mapped import MappedSource
from wholestore.store.source import Plan
from wholestore.store.table import Table


class Reachable(NamedTuple):
    rows: Rows
    slots: torch.Tensor | None  # each id's row, unless that is the id itself
    codec: Quantized | None = None  # where the rows are still quantized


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


def make_reachable(table: Table, ids: torch.Tensor, plan: Plan | None) -> Reachable:
    """A mapped table as it is. Any other source reads each distinct id once, into a buffer."""
    source, runtime = table.source, table.runtime
    if isinstance(source, MappedSource):
        return Reachable(table.shards.mapped, None)
    if isinstance(source, MappedDecodedSource) and isinstance(table.codec, Quantized):
        return Reachable(table.shards.mapped, None, table.codec)
    route = Route(table.exchange.owners.undivided, ids, keeps_own=False)
    distinct = route.shard_rows  # the places that are left over hold absent ids
    if ids.is_cpu:  # where the count costs no wait
        read_counts([route])
        distinct = distinct[: route.distinct]
    elif plan is not None:
        plan.checked.append(route)
    buffer = runtime.empty((len(distinct), *table.row.shape), table.row.dtype)
    source.read(distinct, buffer, ABSENT, plan)
    return Reachable(Rows.of(runtime, buffer), route.slots)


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
