"""Mapping what a server holds into a job."""

import functools
import json
import mmap
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.comm.job import Job
from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidValueError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.storage import map_sealed
from wholestore.persist.objects.kinds import saved_kind
from wholestore.persist.stored.values import arrays_in, decode
from wholestore.sharing.catalog import Catalog
from wholestore.sharing.client import Client, connect
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.ids.fixed_keys import FixedKeys
from wholestore.table.ids.ids import Ids
from wholestore.table.ids.keys import KeyRules
from wholestore.table.ids.ranges import RangeIds
from wholestore.table.shards.in_memory import MemoryShards
from wholestore.table.shards.shards import Shards
from wholestore.table.table import Table

_PLACEMENT = Placement("continuous", "cpu")


@collective("attach")
def attach(comm: Communicator, name: str, *, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Collective. The objects that `wholestore serve NAME` holds, read-only and without a copy.

    They outlive the server.

    Args:
        comm: The ranks that map them. Each of their hosts needs a server.
        name: The server's.
        names: Takes only these objects.

    Returns:
        The objects by name.

    Raises:
        InvalidValueError: Nothing is served under that name, or it lacks one of `names`.
        DeadlineError: The server is still loading, or does not answer.

    Example:
        >>> x = ws.attach(comm, "papers")["x"]
    """
    job = job_of(comm, "attach")
    with job.vote("attach") as vote, connect(name, job.channel.timeout) as server:
        catalog = server.catalog
        objects = _choose(catalog, name, names)
        checksum = zlib.crc32(json.dumps(vars(catalog)).encode())
        vote.signature = f"{name!r} with the layout {checksum:08x}, {list(objects)}"
        partitions = _partitions(job.size, _Served(server), objects)
        parts: dict[str, tuple[Ids, Shards]] = {}
        arrays: dict[str, Any] = {}
        for tag, array in arrays_in([entry["value"] for entry in objects.values()]):
            if tag == "table":
                shards = _map(server, array, partitions.get(array), job)
                parts[array] = _ids(job, server, array, shards.slots), shards
            else:
                with _descriptor(server, array) as descriptor:
                    private = _map_privately(catalog, array, descriptor)
                arrays[array] = private.numpy() if tag == "ndarray" else private

    # Only now that no rank can fail, since all must number their tables alike.
    for array, (ids, shards) in parts.items():
        arrays[array] = front_of(Table(job, ids, shards, catalog.codec(array)))
    with Explaining("attach"):
        states = {key: decode(e["value"], lambda _, a: arrays[a]) for key, e in objects.items()}
        return {key: saved_kind(objects[key]).make(state) for key, state in states.items()}


def _map(server: Client, array: str, partition: Partition | None, job: Job) -> Shards:
    partition = partition or Partition.even(server.catalog.shape(array)[0], job.size)
    row = server.catalog.row(array)
    with _descriptor(server, array) as descriptor:
        storage = map_sealed(job, _PLACEMENT, partition, row.size, descriptor)
    return MemoryShards(job, _PLACEMENT, partition, row, storage)


def _ids(job: Job, server: Client, array: str, slots: Partition) -> Ids:
    if (keys := server.catalog.keys.get(array)) is None:
        return RangeIds(job, slots)
    rules = KeyRules(*(keys[field] for field in KeyRules._fields))
    index = functools.partial(_map, server, keys["index"], None)
    return FixedKeys.attached(rules, keys["seed"], slots.rows, index, job)


def _choose(catalog: Catalog, name: str, names: Iterable[str] | None) -> dict[str, Any]:
    chosen = (
        [names] if isinstance(names, str) else list(catalog.objects if names is None else names)
    )
    for missing in (key for key in chosen if key not in catalog.objects):
        raise InvalidValueError(f"{name!r} has no {missing!r}; it holds {list(catalog.objects)}")
    return {key: catalog.objects[key] for key in chosen}


@contextmanager
def _descriptor(server: Client, array: str) -> Iterator[int | None]:
    """An array without bytes has none."""
    descriptor = server.descriptor(array) if server.catalog.size(array) else None
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


class _Served:
    def __init__(self, server: Client) -> None:
        self._server = server

    def shape(self, array: str) -> list[int]:
        return self._server.catalog.shape(array)

    def number(self, array: str, row: int) -> int:
        with _descriptor(self._server, array) as descriptor:
            assert descriptor is not None
            return int.from_bytes(os.pread(descriptor, 8, 8 * row), sys.byteorder)


def _partitions(ranks: int, served: _Served, objects: dict[str, Any]) -> dict[str, Partition]:
    """Of the tables that their kinds do not divide evenly."""
    partitions: dict[str, Partition] = {}
    for entry in objects.values():
        ends = [saved_kind(entry).row_ends(entry["value"], served, r, ranks) for r in range(ranks)]
        partitions |= {array: Partition((0, *(each[array] for each in ends))) for array in ends[0]}
    return partitions


def _map_privately(catalog: Catalog, array: str, descriptor: int | None) -> torch.Tensor:
    """torch has no read-only tensors, so a write to this one copies the page that it touches."""
    dtype, shape = catalog.dtype(array), catalog.shape(array)
    if descriptor is None:
        return torch.empty(shape, dtype=dtype, device=CPU)
    pages = mmap.mmap(descriptor, catalog.size(array), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
