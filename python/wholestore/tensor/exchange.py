"""Gather between ranks that cannot map each other. Each distinct id travels once.

A gather is prepared inside the call's agreement, where it does all that can fail on one rank alone.
"""

import functools
from collections.abc import Callable

import torch

from wholestore.comm.agreement import Agreement
from wholestore.tensor.dtypes import RowFormat, is_fused, narrower
from wholestore.tensor.owners import Hierarchy, Owners
from wholestore.tensor.route import Mail, Route
from wholestore.tensor.rows import ABSENT, NEGATIVE, Rows
from wholestore.tensor.table import Access, Table

# Called after the agreement, it serves the other ranks and returns what completes the result.
Start = Callable[[], Callable[[], None]]


def start_cached_gather(
    table: Table, call: Agreement, ids: torch.Tensor, out: torch.Tensor, skips: int
) -> Start:
    cache = table.access().cache
    if cache is None or table.cached_at_owner:
        return start_gather(table, call, ids, out, skips)
    rows = cache.landing(out)
    misses = cache.look_up(ids, rows)
    start_misses = start_gather(table, call, misses.ids, rows, skips | ABSENT)

    def start() -> Callable[[], None]:
        complete = start_misses()

        def finish() -> None:
            complete()
            cache.admit(misses, rows, out)

        return finish

    return start


def start_gather(
    table: Table, call: Agreement, ids: torch.Tensor, out: torch.Tensor, skips: int
) -> Start:
    access, row = table.access(), table.row
    # A cache takes rows as they are stored.
    wire = RowFormat(row.dtype if table.cache_rows else narrower(row.dtype, out.dtype), row.shape)
    call.signature = f"table {table.number}, rows as {wire.dtype}"
    if access.hierarchy is not None:
        return _RelayedGather(table, access, access.hierarchy, call, ids, out, wire, skips).start
    fetch = _Fetch(access.owners, call, ids, wire, skips)
    return lambda: fetch.finisher(_serve_from_shard(table, access, fetch), out)


class _Fetch:
    """Brings one row for each distinct id into `rows`."""

    def __init__(
        self, owners: Owners, call: Agreement, ids: torch.Tensor, wire: RowFormat, skips: int
    ) -> None:
        self.runtime, self.wire = owners.job.runtime, wire
        self.route = Route(owners, ids, skips)
        self.rows = self.runtime.empty((self.route.distinct, *wire.shape), wire.dtype)
        self.own_rows = self.rows[self.route.remote :]
        self.mail = Mail(call, self.route)
        self._skips = NEGATIVE | skips

    def expand(self, slots: torch.Tensor, out: torch.Tensor) -> None:
        Rows.of(self.runtime, self.rows).gather(slots, out, self._skips)

    def finisher(self, wait: Callable[[], object], out: torch.Tensor) -> Callable[[], None]:
        def finish() -> None:
            wait()
            self.expand(self.route.slots, out)

        return finish


def _serve_from_shard(table: Table, access: Access, fetch: _Fetch) -> Callable[[], object]:
    job, mail, shard = table.job, fetch.mail, access.shard
    mail.deliver_ids("gather", fetch.wire)
    cached, read = table.cached_at_owner and table.cache_rows > 0, shard.gather
    if cached and access.cache is not None:
        read = functools.partial(access.cache.read, shard)
    # Only a cache, or a cast that torch does, needs memory here, and so might fail.
    safe = not cached and is_fused(shard.row.dtype, fetch.wire.dtype)
    with job.channel.committed("gather") if safe else job.agree("gather"):
        read(mail.ids, mail.rows)
        if not safe:
            read(fetch.route.own_rows, fetch.own_rows)
    with job.channel.committed("gather"):
        wait = mail.reply("gather", fetch.rows)
        if safe:
            read(fetch.route.own_rows, fetch.own_rows)
    access.owners.meter.count_own(len(fetch.own_rows))
    return wait


class _RelayedGather:
    """Reads this host's rows directly. Each other row comes to one rank, which passes it on."""

    def __init__(
        self,
        table: Table,
        access: Access,
        hierarchy: Hierarchy,
        call: Agreement,
        ids: torch.Tensor,
        out: torch.Tensor,
        wire: RowFormat,
        skips: int,
    ) -> None:
        self._table, self._access, self._hierarchy, self._out = table, access, hierarchy, out
        self._near, far = hierarchy.split(ids, skips)
        self._fetch = _Fetch(hierarchy.relays, call, far, wire, skips | ABSENT)

    def start(self) -> Callable[[], None]:
        job, fetch, mail = self._table.job, self._fetch, self._fetch.mail
        mail.deliver_ids("gather", fetch.wire)
        # Between two agreements, so that it reads what the owners would have sent.
        with job.agree("gather") as call:
            self._hierarchy.near.gather(self._near, self._out, ABSENT)
            asked = torch.cat([mail.ids, fetch.route.own_rows]).add_(self._hierarchy.relays.own[0])
            onward = _Fetch(self._access.owners, call, asked, fetch.wire, 0)
        arrival = _serve_from_shard(self._table, self._access, onward)
        with job.channel.committed("gather"):
            others, own = onward.route.slots.split([len(mail.ids), len(fetch.own_rows)])
            arrival()
            onward.expand(others, mail.rows)
            wait = mail.reply("gather", fetch.rows)
            onward.expand(own, fetch.own_rows)
        return fetch.finisher(wait, self._out)
