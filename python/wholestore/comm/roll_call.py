"""Finding out, when a wait fails, which ranks are to blame."""

import selectors
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from wholestore.bindings.mailbox import State
from wholestore.comm.listener import Address, Listener

_PATIENCE_SECONDS = 1.0
_AT_ONCE, _SECONDS_TO_CONNECT = 256, 0.4
_SECONDS_TO_END = 0.2  # a killed process may still take a connection while it ends


class Attendance(Protocol):
    """Some of the other ranks."""

    def announce(self, state: State) -> None: ...

    def states(self) -> dict[int, State]:
        """What each has announced, or `closed` if it is known to have ended without a word."""


class RollCall:
    """A rank whose wait fails tells all others, once. Those that are waiting answer in kind."""

    def __init__(self, parts: Sequence[Attendance]) -> None:
        self._parts, self._answered = parts, False

    @property
    def called(self) -> bool:
        return not {State.waiting, State.gave_up}.isdisjoint(self._states().values())

    def answer(self, state: State) -> None:
        if not self._answered:
            self._answered = True
            for part in self._parts:
                part.announce(state)

    def take(self) -> tuple[list[int], list[int], list[int]]:
        """The ranks that gave up, those that are gone, and those that are silent."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self.answer(State.waiting)
        while True:
            states = sorted(self._states().items())
            gave_up = [rank for rank, state in states if state == State.gave_up]
            gone = [rank for rank, state in states if state == State.closed]
            silent = [rank for rank, state in states if state in (State.absent, State.present)]
            if gave_up or gone or not silent or time.monotonic() > deadline:
                return gave_up, gone, silent
            time.sleep(0.01)

    def _states(self) -> dict[int, State]:
        return {rank: state for part in self._parts for rank, state in part.states().items()}


def ranks_text(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"


class RemoteAttendance:
    """The ranks of other hosts. It connects to them only once something has failed.

    It cannot go through the speakers, who may be the ones that failed.
    """

    def __init__(self, rank: int, listener: Listener, others: Mapping[int, Address]) -> None:
        self._rank, self._listener, self._others = rank, listener, others
        self._states = dict.fromkeys(others, State.present)
        self._second_try: tuple[float, State] | None = None

    def announce(self, state: State) -> None:
        self._tell_all(list(self._others), state)
        self._second_try = time.monotonic() + _SECONDS_TO_END, state

    def states(self) -> dict[int, State]:
        if self._second_try is not None and time.monotonic() > self._second_try[0]:
            (_, own), self._second_try = self._second_try, None
            self._tell_all([r for r, state in self._states.items() if state == State.present], own)
        while arrivals := self._listener.arrivals():
            for connection, rank, state in arrivals:
                connection.close()
                self._states[rank] = State(state)
        return self._states

    def _tell_all(self, ranks: list[int], state: State) -> None:
        for first in range(0, len(ranks), _AT_ONCE):
            with suppress(OSError):  # such as a lack of descriptors; the deadlines still hold
                self._tell(ranks[first : first + _AT_ONCE], state)

    def _tell(self, ranks: list[int], state: State) -> None:
        with selectors.DefaultSelector() as connecting, ExitStack() as sockets:
            for rank in ranks:
                connection = sockets.enter_context(self._others[rank].connect())
                connecting.register(connection, selectors.EVENT_WRITE, (rank, connection))
            deadline = time.monotonic() + _SECONDS_TO_CONNECT
            while connecting.get_map() and (left := deadline - time.monotonic()) > 0:
                for key, _ in connecting.select(left):
                    rank, connection = connecting.unregister(key.fd).data
                    try:
                        connection.send(self._others[rank].greeting(self._rank, state))
                    except ConnectionError:
                        if self._states[rank] == State.present:
                            self._states[rank] = State.closed
                    except OSError:  # cut off, and so silent
                        pass
