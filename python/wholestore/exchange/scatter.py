"""Scatter through the rows' owners, always straight, so that they write in rank order."""

import zlib

import torch

from wholestore.comm.vote import Vote
from wholestore.device.host import as_bytes
from wholestore.exchange.inbox import Inbox, open_inboxes
from wholestore.exchange.route import Route, read_counts
from wholestore.memory.row_format import RowFormat, narrower
from wholestore.memory.rows import Rows


class Scatter:
    """Made inside the call's vote, where it does all that can fail on one rank alone."""

    def __init__(
        self, vote: Vote, route: Route, stored: RowFormat, values: torch.Tensor, adds: bool
    ) -> None:
        runtime = route.owners.runtime
        read_counts([route])
        values = values.view(route.ids.numel(), *stored.shape)
        if adds:
            # Sums are taken in the table's dtype, so they travel in it too.
            self._rows = runtime.empty((route.distinct, *stored.shape), stored.dtype)
            as_bytes(self._rows).zero_()
            Rows.of(runtime, self._rows).add(route.slots, values)
        else:
            last_of_each = Rows.of(runtime, route.order).take(
                route.starts[1 : route.distinct + 1] - 1
            )
            wire = narrower(values.dtype, stored.dtype)
            self._rows = Rows.of(runtime, values).take(last_of_each, wire)
        dtype = zlib.crc32(str(self._rows.dtype).encode())
        self._stored, self._dtypes = stored, vote.greatest(dtype, -dtype)
        self._inbox = Inbox(vote, route, RowFormat(self._rows.dtype, stored.shape))

    def deliver(self, operation: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """After the vote. Rows of this rank's shard and their values, in the order of the ranks.

        Written in that order, the result does not depend on who owns a row.
        """
        inbox, route, job = self._inbox, self._inbox.route, self._inbox.route.owners.job
        if sum(self._dtypes.value) != 0:  # the ranks' values differ in dtype
            with job.vote(operation):
                self._rows = job.runtime.upload(self._rows, self._stored.dtype)
                inbox.formats = (self._stored,)
                inbox.allocate(sum(inbox.received))
        else:
            open_inboxes(operation, [inbox])
        with job.channel.committed(operation):
            job.transport.start(operation, [inbox.id_payload(), inbox.row_payload(self._rows)])()
        route.owners.meter.count(route, inbox.formats[0].size, to_relays=False)
        before = sum(inbox.received[: job.rank])
        return [
            (inbox.ids[:before], inbox.rows[:before]),
            (route.own_rows, self._rows[route.remote :]),
            (inbox.ids[before:], inbox.rows[before:]),
        ]
