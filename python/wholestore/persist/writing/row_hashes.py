"""A hash of each of a rank's rows, kept from one incremental save to the next.

Nothing tracks writes, so those through views and by users' kernels are found like any other.
"""

import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wholestore.bindings.row_hashes import hash_rows, hash_rows_on_gpu
from wholestore.device.cpu import Runtime
from wholestore.device.cuda import CudaRuntime
from wholestore.device.host import CPU, as_bytes, make_room, to_host
from wholestore.persist.writing.own_rows import OwnRows
from wholestore.table.front.create import rows_per_chunk

Int64s = NDArray[np.int64]

NONE: Int64s = np.empty(0, np.int64)
HASH_BYTES = 8  # a row of this size, such as a key, is its own hash

_SEED = secrets.randbits(64)  # so that no pair of rows is mistaken in every run
_ROWS_AT_ONCE, _ROWS_AT_ONCE_ON_A_GPU = 2**17, 2**20


class HashChanges(NamedTuple):
    """How a rank's rows differ from those that it had. Places count from its first row."""

    now: Int64s  # the hashes of all its rows
    kept: int  # places that it had before too
    places: Int64s  # those of them with another row, ascending
    replaced: Int64s  # the hashes that were there
    cut: Int64s  # those of the places that it no longer has

    @property
    def appended(self) -> Int64s:
        return np.arange(self.kept, len(self.now))

    def before(self, places: Int64s) -> Int64s:
        """The old hashes of some ascending places that were kept, and then of all that were cut."""
        hashes = self.now[places]
        hashes[np.isin(places, self.places)] = self.replaced[np.isin(self.places, places)]
        return np.concatenate([hashes, self.cut])


class RowHashes:
    def __init__(self) -> None:
        self._room, self.count = NONE, 0

    def update(self, count: int, chunks: Iterator[Int64s]) -> HashChanges:
        """In place, so that a save needs no second set of them."""
        kept, places, replaced, start = min(count, self.count), [NONE], [NONE], 0
        cut = self._room[kept : self.count].copy()
        if count > len(self._room):
            make_room(HASH_BYTES * count)
            old, self._room = self._room, np.empty(count + count // 4, np.int64)  # mostly untouched
            self._room[:kept] = old[:kept]
        for chunk in chunks:
            old = self._room[start : min(start + len(chunk), kept)]
            differing = np.flatnonzero(old != chunk[: len(old)])
            places.append(differing + start)
            replaced.append(old[differing])
            self._room[start : (start := start + len(chunk))] = chunk
        self.count = count
        now = self._room[:count]
        return HashChanges(now, kept, np.concatenate(places), np.concatenate(replaced), cut)


def hashes_of(own: OwnRows, runtime: Runtime) -> Iterator[Int64s]:
    """Rows on the rank's GPU are hashed there."""
    rows = own.tensor
    lie_there = own.fetch is None and rows.device == runtime.device and rows.is_contiguous()
    if not (isinstance(runtime, CudaRuntime) and lie_there and own.row_bytes != HASH_BYTES):
        yield from hashes_on_host(own.count, own.row_bytes, own.span)
        return
    for some in rows.split(_ROWS_AT_ONCE_ON_A_GPU):
        hashes = runtime.empty((len(some),), torch.int64)
        hash_rows_on_gpu(runtime.backend, some, _SEED, hashes)
        yield to_host(hashes).numpy()


def hashes_on_host(
    count: int, row_bytes: int, span: Callable[[int, int], torch.Tensor]
) -> Iterator[Int64s]:
    step = min(rows_per_chunk(row_bytes), _ROWS_AT_ONCE)
    for start in range(0, count, step):
        rows = span(start, min(start + step, count))
        if row_bytes == HASH_BYTES:
            yield as_bytes(rows).numpy().view(np.int64)
        else:
            hashes = torch.empty(len(rows), dtype=torch.int64, device=CPU)
            hash_rows(rows, _SEED, hashes, torch.get_num_threads())
            yield hashes.numpy()
