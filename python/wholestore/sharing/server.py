"""The process that holds the memory, and hands out descriptors of it.

A client first gets one line of JSON, the catalog. For each line that it then sends, an array's
name in JSON, it gets one byte with that array's descriptor.
"""

import errno
import gc
import json
import os
import socket
import socketserver
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from wholestore.bindings import memory_files
from wholestore.bindings.memory import trim_buffers
from wholestore.comm.communicator import Communicator
from wholestore.comm.descriptor_sockets import is_own_user
from wholestore.device.host import as_bytes
from wholestore.errors import InvalidValueError
from wholestore.memory.segment_file import SegmentFile
from wholestore.persist.objects.arguments import entry_for
from wholestore.persist.stored.values import Array
from wholestore.sharing.address import address_of
from wholestore.sharing.catalog import PROTOCOL, Catalog
from wholestore.sharing.inputs import load_inputs
from wholestore.table.front.create import from_tensor
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.ids.directory import BUCKET
from wholestore.table.ids.key_set import KeySet
from wholestore.table.shards.shards import Shards

_LONGEST_REQUEST = 2**20


class Server(socketserver.ThreadingUnixStreamServer):
    """Takes its name at once, so that a taken one is refused before anything is loaded."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, name: str) -> None:
        super().__init__(address_of(name), _Session, bind_and_activate=False)
        self.greeting = b""
        self.segments: dict[str, SegmentFile | None] = {}
        self._mapped: list[Shards] = []  # so that tools count the memory as this process's
        try:
            self.server_bind()
        except OSError as error:
            self.server_close()
            if error.errno != errno.EADDRINUSE:
                raise
            raise InvalidValueError(
                f"the name {name!r} is taken; choose another, or stop the server that "
                "`wholestore serve --list` shows"
            ) from None

    def load(self, comm: Communicator, paths: Iterable[str]) -> Catalog:
        """Reads the paths in a job of one rank, seals the memory and starts to listen."""
        arrays: dict[str, Array] = {}
        inputs = load_inputs(comm, paths)
        objects = {name: entry_for(name, thing, arrays) for name, thing in inputs.items()}
        catalog = Catalog(objects, {}, {}, {})
        for name, array in arrays.items():
            catalog.arrays[name] = str(array.dtype).removeprefix("torch."), list(array.shape)
            if not isinstance(array, WholeTensor):
                array = from_tensor(comm, as_bytes(array.contiguous()))
            table = table_of(array, name)
            self._mapped.append(table.shards)
            self._offer(name, table.shards.file())
            if table.codec.name:
                catalog.codecs[name] = table.codec.name
            if isinstance(keys := table.ids, KeySet):
                index = f"{name}:index"
                while index in arrays:
                    index += "~"
                catalog.arrays[index] = "uint8", [keys.slots.index.buckets, *BUCKET.shape]
                catalog.keys[name] = {**keys.rules._asdict(), "seed": keys.seed, "index": index}
                self._offer(index, keys.slots.buckets.file)
        greeting = {"protocol": PROTOCOL, "process": os.getpid(), "catalog": vars(catalog)}
        self.greeting = f"{json.dumps(greeting)}\n".encode()
        _return_temporaries()
        self.server_activate()
        return catalog

    def _offer(self, array: str, file: SegmentFile | None) -> None:
        self.segments[array] = file
        if file is not None:
            memory_files.forbid_writing(file.fileno())

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return is_own_user(request)

    def server_close(self) -> None:
        super().server_close()
        self.segments, self._mapped = {}, []


def _return_temporaries() -> None:
    """Allocators keep freed memory for a next time, which a server never has."""
    gc.collect()
    trim_buffers()


class _Session(socketserver.StreamRequestHandler):
    server: Server

    def handle(self) -> None:
        # The client may have gone, or may not be one of ours.
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            self.wfile.write(self.server.greeting)
            while line := self.rfile.readline(_LONGEST_REQUEST):
                file = self.server.segments[json.loads(line)]
                socket.send_fds(self.connection, [b"."], [file.fileno()] if file else [])
