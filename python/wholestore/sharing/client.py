"""A connection to a server."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from wholestore.comm.descriptor_sockets import is_own_user
from wholestore.errors import BackendError, DeadlineError, InvalidValueError
from wholestore.formats.source import naming
from wholestore.sharing.address import address_of, taken_names
from wholestore.sharing.catalog import PROTOCOL, Catalog

_RETRY_SECONDS = 0.1


class Client:
    def __init__(self, name: str, connection: socket.socket) -> None:
        self._connection = connection
        if not is_own_user(connection):
            raise BackendError(f"another user holds the name {name!r}; serve under another name")
        with connection.makefile("rb") as lines:
            line = lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError
        with naming(f"the answer of {name!r}"):
            greeting = json.loads(line)
            if greeting["protocol"] != PROTOCOL:
                raise BackendError("another version of wholestore serves it; start it again")
            self.process: int = greeting["process"]
            self.catalog = Catalog(**greeting["catalog"])
            self.catalog.check()

    def descriptor(self, array: str) -> int:
        """For the caller to close."""
        self._connection.sendall(f"{json.dumps(array)}\n".encode())
        answer, descriptors, _, _ = socket.recv_fds(self._connection, 1, 1)
        if not answer:
            raise ConnectionResetError
        if not descriptors:
            raise BackendError("too many open files; raise the limit with `ulimit -n`")
        return descriptors[0]


@contextmanager
def connect(name: str, timeout: float, *, patient: bool = True) -> Iterator[Client]:
    """If `patient`, it waits for a server that is still loading."""
    address, deadline = address_of(name), time.monotonic() + timeout * patient
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        while connection.connect_ex(address) != 0:
            if name not in (names := taken_names()):
                others = f"this user serves {', '.join(names)}" if names else "nothing else is"
                raise InvalidValueError(
                    f"{name!r} is not served on this host ({others}); start it with "
                    f"`wholestore serve {name} PATH...`"
                )
            if time.monotonic() >= deadline:
                advice = f" after {timeout:g} s; wait for it, or raise `timeout`" * patient
                raise DeadlineError(f"the server of {name!r} is still loading{advice}")
            time.sleep(_RETRY_SECONDS)
        try:
            yield Client(name, connection)
        except TimeoutError:
            raise DeadlineError(
                f"the server of {name!r} did not answer in {timeout:g} s; it may be suspended"
            ) from None
        except ConnectionError:
            raise BackendError(f"the server of {name!r} has just ended; start it again") from None
