"""Digests that tell one run's data from another's, whatever the ranks and the memory."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.bindings.row_hashes import hash_rows
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming
from wholestore.graph.graph import topology_of
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.front.whole_tensor import table_of

_BYTES_AT_ONCE = 2**20  # malloc would keep larger temporaries for the whole run


def of_objects(comm: ws.Communicator, objects: Mapping[str, Any]) -> dict[str, str]:
    """Collective. A digest for each graph, table, array or plain value."""
    with job_of(comm, "train").vote("reading the data") as vote:
        sums = vote.share({name: list(_terms(comm, thing)) for name, thing in objects.items()})
    return {name: _digest([its[name] for its in sums.value]) for name in objects}


def of_file(comm: ws.Communicator, path: Path) -> dict[str, str]:
    """Collective. Its tables would not do, since they may be quantized as they are read."""
    with job_of(comm, "train").vote("reading the data") as vote, naming(path):
        with path.open("rb") as file:
            total, size = 0, os.fstat(file.fileno()).st_size
            for start in range(0, size, _BYTES_AT_ONCE)[comm.rank :: comm.size]:
                total += zlib.crc32(os.pread(file.fileno(), _BYTES_AT_ONCE, start)) * (start + 1)
        sums = vote.share([total])
    return {"file": _digest(sums.value)}


def _digest(by_rank: list[list[int]]) -> str:
    sums = [sum(terms) % 2**64 for terms in zip(*by_rank, strict=True)]
    return hashlib.blake2b(str(sums).encode(), digest_size=8).hexdigest()


def _terms(comm: ws.Communicator, thing: Any) -> Iterator[int]:
    """Numbers whose sums over the ranks depend on the contents alone."""
    if isinstance(thing, ws.Graph | ws.HeteroGraph):
        nodes, edges = topology_of(thing)
        thing = {s.name: s.tables() for s in nodes} | {(s.name,): s.csc.tables() for s in edges}
    if isinstance(thing, dict):
        for name, value in thing.items():
            yield from (*_terms(comm, name), *_terms(comm, value))
    elif isinstance(thing, ws.WholeTensor):
        yield _sum_of_rows(thing)
    elif comm.rank > 0:
        yield 0
    elif isinstance(thing, np.ndarray | torch.Tensor):
        yield zlib.crc32(np.asarray(thing).tobytes())
    else:
        yield zlib.crc32(ascii(thing).encode())


def _sum_of_rows(whole: ws.WholeTensor) -> int:
    """Each row's hash times an odd number for its place, which wraps around."""
    table, total, first = table_of(whole, "train"), 0, whole.row_range[0]
    for _, rows in table.blocks(rows_per_chunk(table.row.size, _BYTES_AT_ONCE)):
        places = torch.arange(first, first := first + len(rows))
        hashes = torch.empty_like(places)
        hash_rows(rows.cpu().contiguous().view(len(rows), -1).view(torch.uint8), 0, hashes)
        total += int((hashes * (2 * places + 1)).sum())
    return total
