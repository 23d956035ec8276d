"""The shared memory in which the ranks of a host vote, and CPU ranks pass payload."""

from collections.abc import Callable, Sequence

from wholestore.bindings import mailbox as native
from wholestore.bindings.mailbox import State
from wholestore.comm.deadlines import Waits
from wholestore.comm.hosts import Hosts
from wholestore.comm.transport import Payload


class HostMailbox:
    """It takes over the descriptor. A wait spins for `spin` seconds, and then sleeps."""

    def __init__(self, waits: Waits, descriptor: int, hosts: Hosts, spin: float) -> None:
        self._waits, self._neighbours, self._place = waits, hosts.neighbours, hosts.place
        self._native = native.Mailbox(descriptor, hosts.place, len(hosts.neighbours), spin)

    def all_gather(self, operation: str, message: bytes, timeout: float | None) -> list[bytes]:
        """The message of each of the host's ranks."""
        rounds, continues = [], True
        while continues:
            message = self._native.post(message)
            self._waits.until(operation, self._round_is_complete, timeout)
            messages, continues = self._native.read()
            rounds.append(messages)
        if len(rounds) == 1:
            return messages
        return [b"".join(parts) for parts in zip(*rounds, strict=True)]

    def start(self, operation: str, payloads: Sequence[Payload]) -> Callable[[], object]:
        """As a Transport, for a job on one host. The ranks copy, so it is done on return."""
        transfer = native.Transfer(self._native, payloads)
        self._waits.until(
            operation, lambda seconds: transfer.advance(seconds) or self._require_everyone()
        )
        return lambda: None

    def announce(self, state: State) -> None:
        self._native.announce(state)

    def states(self) -> dict[int, State]:
        states = dict(zip(self._neighbours, self._native.states(), strict=True))
        del states[self._neighbours[self._place]]
        return states

    def close(self) -> None:
        if self._native.states()[self._place] == State.present:  # a failure stays on show
            self.announce(State.closed)

    def _round_is_complete(self, seconds: float) -> bool:
        return self._native.wait(seconds) or self._require_everyone()

    def _require_everyone(self) -> bool:
        # In this order, since a rank may complete the round and end just after a wait.
        if State.closed in self._native.states() and not self._native.wait(0):
            raise ConnectionError
        return False
