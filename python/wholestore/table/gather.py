"""Gathering from any number of tables in one exchange."""

from collections.abc import Callable, Container, Sequence

import torch

from wholestore.bindings.gate import Gate
from wholestore.errors import Explaining
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Table


def gather_together(
    operation: str, requests: Sequence[tuple[Table, torch.Tensor]]
) -> list[torch.Tensor]:
    """The rows for each table's ids, which are ready for a source. Collective if any table is."""
    results: dict[int, torch.Tensor] = {}

    def read(place: int, plan: CallPlan | None) -> None:
        results[place] = read_rows(*requests[place], plan)

    read_together(operation, [table for table, _ in requests], read)
    return [results[place] for place in range(len(requests))]


def read_rows(table: Table, ids: torch.Tensor, plan: CallPlan | None) -> torch.Tensor:
    """A new tensor, which holds the rows once the plan is complete."""
    rows = table.runtime.empty((*ids.shape, *table.row.shape), table.row.dtype)
    table.source.read(ids, rows, 0, plan)
    return rows


def read_together(
    operation: str,
    tables: Sequence[Table],
    read: Callable[[int, CallPlan | None], None],
    training: Container[Table] = (),
) -> None:
    """Calls `read` with each table's place. It takes one vote for those of each communicator.

    The owners of the keyed tables in `training` must hear of the call, and may insert keys.
    """
    for job in dict.fromkeys(table.job for table in tables):
        places = [place for place, table in enumerate(tables) if table.job is job]
        moves_keys = any(tables[place] in training for place in places)
        if not (moves_keys or any(tables[place].exchanges for place in places)):
            with Explaining(operation), Gate(*(tables[place].gate for place in places)):
                for place in places:
                    read(place, None)
            continue
        with job.section(operation), job.moving_keys(operation, moves_keys):
            with job.vote(operation) as vote:
                plan = CallPlan(vote)
                if moves_keys:
                    job.runtime.before_write()
                for place in places:
                    read(place, plan)
                plan.prepare()
            plan.start()()
