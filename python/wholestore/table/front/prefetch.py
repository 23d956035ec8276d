"""Telling the owners of rows on a disk which ones will be needed."""

from collections.abc import Callable, Sequence

import torch

from wholestore.exchange.fetch import Served
from wholestore.memory.row_format import RowFormat
from wholestore.table.front.arguments import ArrayLike, as_ids
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Table


def prefetch_rows(tables: Sequence[Table], ids_at: Callable[[int], ArrayLike]) -> None:
    """Collective if a paged table is. For any other table it does nothing.

    `ids_at` gives the ids for a place among the tables, ready for `as_ids`.
    """
    paged = [(place, table) for place, table in enumerate(tables) if table.shards.paged]
    for job in dict.fromkeys(table.job for _, table in paged):
        its = [(place, table) for place, table in paged if table.job is job]
        with job.section("prefetch"):
            with job.vote("prefetch") as vote:
                plan = CallPlan(vote)
                for place, table in its:
                    _hint(table, as_ids(ids_at(place), table.runtime).view(-1), plan)
                plan.prepare()
            plan.start()()


def _hint(table: Table, ids: torch.Tensor, plan: CallPlan) -> None:
    """It is a gather of rows without bytes. A bad id is left to the lookup that has it."""
    shards, first = table.shards, 0
    if not table.keyed:
        ids, first = ids[(ids >= 0) & (ids < table.count)], shards.first
    if shards.direct:
        return shards.prefetch(ids)
    nothing = RowFormat(shards.row.dtype, (0,))
    served = Served(lambda own, _: shards.prefetch(own + first), shards.mapped, nothing)
    out = table.runtime.empty((len(ids), 0), nothing.dtype)
    plan.vote.signature += f"{table.name}; "
    plan.fetches.append(table.exchange.fetch(served, ids, out, 0))
