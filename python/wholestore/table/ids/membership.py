"""Whether a table holds keys, and removing some."""

from collections.abc import Callable

import torch

from wholestore.bindings.key_group import REMOVE
from wholestore.errors import Explaining
from wholestore.exchange.fetch import Served, prepare_fetches, start_fetches
from wholestore.memory.row_format import RowFormat
from wholestore.memory.rows import Rows
from wholestore.table.ids.admission import Admission, Arrival, announce
from wholestore.table.ids.key_set import key_set_of
from wholestore.table.sources.source import CallPlan
from wholestore.table.table import Table

_FLAG = RowFormat(torch.bool, ())


def contains(table: Table, operation: str, check: Callable[[], torch.Tensor]) -> torch.Tensor:
    """For each key that `check` gives. Collective if the table is."""
    if table.exchanges:
        with table.job.section(operation):
            return _ask_owners(table, operation, check)
    with Explaining(operation), table.gate, table.job.key_lock(operation):
        return table.ids.slots_of(check()) >= 0


def remove(table: Table, check: Callable[[], torch.Tensor]) -> None:
    """Collective."""
    job = table.job
    with job.section("remove"), job.moving_keys("remove"):
        with job.vote("remove") as vote:
            vote.signature, keys, key_set = table.name, check(), key_set_of(table)
            job.runtime.before_write()
            plan = CallPlan(vote)
            batch = announce(plan, table.exchange, keys)
            Admission.of(job, plan, REMOVE).changing = Arrival([key_set], batch)
            plan.prepare()
        plan.start()()


def _ask_owners(table: Table, operation: str, check: Callable[[], torch.Tensor]) -> torch.Tensor:
    job = table.job
    with job.vote(operation) as vote:
        vote.signature, keys, locator = table.name, check(), table.ids.locator()

        def read_own(slots: torch.Tensor, flags: torch.Tensor) -> None:
            torch.ge(slots, 0, out=flags)

        held = job.runtime.empty(keys.shape, torch.bool)
        served = Served(read_own, Rows.at(job.runtime, _FLAG, 0, 0, None), _FLAG, locator)
        prepare_fetches(vote, [fetch := table.exchange.fetch(served, keys, held, 0)])
    start_fetches(operation, [fetch])()
    fetch.expand(held)
    return held
