"""A channel with the transport for the tensors of a rank's device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from wholestore.comm.channel import Channel
from wholestore.comm.transport import DeviceGroup, OwnCopy, Payload, ThroughHost, Transport
from wholestore.comm.vote import Vote
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.select import cpu_runtime


class Connection(NamedTuple):
    channel: Channel
    runtime: Runtime
    transport: Transport

    @classmethod
    def over(cls, channel: Channel, runtime: Runtime, device_group: Any = None) -> Self:
        if device_group is not None:
            return cls(channel, runtime, DeviceGroup(device_group))
        if isinstance(runtime, CudaRuntime):
            return cls(channel, runtime, ThroughHost(runtime, channel.transport))
        return cls(channel, runtime, channel.transport)

    @classmethod
    def unusable(cls, channel: Channel, runtime: Runtime) -> Self:
        """For a channel that is being closed."""
        return cls(channel, runtime, OwnCopy())

    def on_host(self) -> Self:
        """For tensors on the host, whatever the rank's device."""
        return self.over(self.channel, cpu_runtime())

    def all_to_all(
        self,
        operation: str,
        rows: torch.Tensor,
        counts: Sequence[int],
        arrivals: Sequence[int] | None = None,
    ) -> tuple[torch.Tensor, list[int]]:
        """Collective. Sends each rank its count of the rows, and returns what came from each.

        It takes two votes, or one where every rank knows its `arrivals`.
        """
        with self.channel.section(operation):
            if arrivals is None:
                with Vote(self.channel, operation) as vote:
                    announced = vote.send_counts(counts)
                arrivals = announced.value
            with Vote(self.channel, operation):
                received = self.runtime.empty((sum(arrivals), *rows.shape[1:]), rows.dtype)
            row_bytes = math.prod(rows.shape[1:]) * rows.itemsize
            with self.channel.committed(operation):
                payload = Payload(rows.contiguous(), counts, received, arrivals, row_bytes)
                self.transport.start(operation, [payload])()
        return received, list(arrivals)
