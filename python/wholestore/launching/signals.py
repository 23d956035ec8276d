"""What the parent of ranks does with the signals that come while they are at work."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from wholestore.comm.stop_request import STOP_SIGNALS

Handler = Callable[[int, FrameType | None], None]


@contextmanager
def forwarding_stops(ranks: Sequence[subprocess.Popen[bytes]]) -> Iterator[None]:
    """A stop signal goes to the ranks that catch it, and this process lives to take their results.

    If none catches it, it has its usual effect here at once.
    """
    forwarded: set[int] = set()

    def forward(number: int, frame: FrameType | None) -> None:
        caught = False
        # Each is asked at the last moment, since the first one's signal can stop them all.
        for rank in ranks:
            if rank.poll() is None and _catches(rank.pid, number):
                caught = True
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, number)
        if caught:
            forwarded.add(number)
        elif callable(handler := before[number]):
            handler(number, frame)
        elif number not in forwarded:  # or else the ranks have stopped, and are about to report
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    before: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with ExitStack() as handlers:
            for number, handler in before.items():
                # Python does not know of a native handler, such as that of `faulthandler`.
                native = handler == signal.SIG_DFL and _catches(os.getpid(), number)
                if handler not in (None, signal.SIG_IGN) and not native:
                    handlers.enter_context(_handling(number, forward))
            yield
    finally:
        for number in forwarded:
            # The program's own handler has had to wait, since it may well exit.
            if callable(before[number]) or any(rank.poll() == -number for rank in ranks):
                signal.raise_signal(number)


class HeldInterrupt:
    """Keeps back the first Ctrl-C of a block, which could cut a message to a rank in two."""

    def __init__(self) -> None:
        self.error: KeyboardInterrupt | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        def hold(number: int, frame: FrameType | None) -> None:
            try:
                before(number, frame)
            except KeyboardInterrupt as error:
                if self.error is not None:
                    raise
                self.error = error

        before: Any = signal.getsignal(signal.SIGINT)
        with ExitStack() as handlers:
            if callable(before):
                handlers.enter_context(_handling(signal.SIGINT, hold))
            yield


@contextmanager
def _handling(number: int, handler: Handler) -> Iterator[None]:
    """Does nothing on another thread than the main one, which alone may set handlers."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _catches(process: int, number: int) -> bool:
    with suppress(OSError):
        for line in Path(f"/proc/{process}/status").read_text(errors="replace").splitlines():
            if line.startswith("SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False
