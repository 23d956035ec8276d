"""Asking the owners whether they hold keys, and having them remove some."""

from collections.abc import Callable

import torch

from wholestore.exchange.fetch import Served, prepare_fetches, start_fetches
from wholestore.exchange.keys import KeyFetch, distinct
from wholestore.memory.row_format import RowFormat
from wholestore.store.keyed.key_set import changing
from wholestore.store.keyed.table import KeyedTable

_FLAG = RowFormat(torch.bool, ())


def ask_owners(
    table: KeyedTable, operation: str, check: Callable[[], torch.Tensor], removes: bool
) -> torch.Tensor:
    """Collective. Whether the table held each of the keys that `check` gives inside the vote."""
    job = table.job
    with job.section(operation):
        with job.vote(operation) as vote:
            vote.signature, source, keys = table.name, table.source, check()
            key_set, slots = source.key_set, source.key_set.slots
            slots.check_intact()

            def read_own(own: torch.Tensor, flags: torch.Tensor) -> None:
                torch.ge(slots.find(own, own), 0, out=flags)

            held = job.runtime.empty(keys.shape, torch.bool)
            fetch = KeyFetch(
                source.exchange.owners, Served(read_own, source.column.rows, _FLAG), keys
            )
            prepare_fetches(vote, [fetch])
        start_fetches(operation, [fetch])()
        fetch.expand(held)
        if removes:
            with changing(operation, [key_set]):
                found = torch.cat(fetch.arrived())  # which by now are slots
                key_set.drop(distinct(job.runtime, found[found >= 0]))
    return held
