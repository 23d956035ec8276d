"""Gather and scatter between ranks that cannot map each other. Each distinct id travels once.

Each class is made inside the call's agreement, where it does all that can fail on one rank alone.
"""

import zlib
from collections.abc import Callable

import torch

from wholestore.comm.agreement import Agreement
from wholestore.runtime.host import as_bytes
from wholestore.tensor.dtypes import RowFormat, is_fused, narrower
from wholestore.tensor.route import Mail, Route
from wholestore.tensor.rows import Rows
from wholestore.tensor.table import Table


class GatherExchange:
    def __init__(
        self,
        table: Table,
        call: Agreement,
        ids: torch.Tensor,
        out: torch.Tensor,
        skip_negative: bool,
    ) -> None:
        call.signature = f"table {table.number}, dtype={out.dtype}"
        self._job, self._shard, self._out = table.job, table.access().shard, out
        wire = self._wire = RowFormat(narrower(table.row.dtype, out.dtype), table.row.shape)
        self._route = Route(table, ids, skip_negative)
        self._fetched = table.job.runtime.empty((self._route.distinct, *wire.shape), wire.dtype)
        self._mail = Mail(table, call, self._route)

    def start(self) -> Callable[[], None]:
        """Serves the other ranks, and returns the function that completes `out`."""
        job, mail, route, fetched = self._job, self._mail, self._route, self._fetched
        mail.deliver_ids("gather", self._wire)
        # Only a cast that torch does needs memory here, and so might fail.
        fused = is_fused(self._shard.row.dtype, fetched.dtype)
        with job.channel.committed("gather") if fused else job.agree("gather"):
            self._shard.gather(mail.ids, mail.rows)
        with job.channel.committed("gather"):
            wait = mail.reply("gather", fetched)
            self._shard.gather(route.shard_rows[route.remote :], fetched[route.remote :])

        def finish() -> None:
            wait()
            Rows.of(job.runtime, fetched).gather(route.slots, self._out, skip_negative=True)

        return finish


class WriteExchange:
    def __init__(
        self, table: Table, call: Agreement, ids: torch.Tensor, values: torch.Tensor, adds: bool
    ) -> None:
        self._job, self._shard, self._adds = table.job, table.access().shard, adds
        runtime, row = table.job.runtime, table.row
        route = self._route = Route(table, ids)
        values = values.view(ids.numel(), *row.shape)
        if adds:
            # Sums are taken in the table's dtype, so they travel in it too.
            self._rows = runtime.empty((route.distinct, *row.shape), row.dtype)
            as_bytes(self._rows).zero_()
            Rows.of(runtime, self._rows).add(route.slots, values)
        else:
            last_of_each = Rows.of(runtime, route.order).take(route.starts[1:] - 1)
            self._rows = Rows.of(runtime, values).take(
                last_of_each, narrower(values.dtype, row.dtype)
            )
        call.signature = f"table {table.number}"
        call.numbers[:, 3] = zlib.crc32(str(self._rows.dtype).encode())
        self._call, self._mail = call, Mail(table, call, route)

    def run(self, operation: str) -> None:
        job, mail, route = self._job, self._mail, self._route
        if len(set(self._call.numbers[:, 3].tolist())) > 1:
            with job.agree(operation):  # the ranks' values differ in dtype
                self._rows = job.runtime.upload(self._rows, self._shard.row.dtype)
        mail.deliver_ids(operation, RowFormat(self._rows.dtype, self._shard.row.shape))
        with job.channel.committed(operation):
            mail.send(operation, self._rows)()
        before = sum(mail.received[: job.rank])
        with job.agree(operation):
            # In rank order, so that the result does not depend on who owns a row.
            self._write(mail.ids[:before], mail.rows[:before])
            self._write(route.shard_rows[route.remote :], self._rows[route.remote :])
            self._write(mail.ids[before:], mail.rows[before:])

    def _write(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        if self._adds:
            self._shard.add(ids, rows)
        else:
            self._shard.scatter(ids, rows, assume_unique=False)
