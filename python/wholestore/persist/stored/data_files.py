"""A checkpoint's safetensors files, each of which ends with the checksums of its blocks."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wholestore.bindings.disk import CHECKED_BLOCK, checksum_blocks
from wholestore.device.host import as_bytes
from wholestore.filesystem import copy_permissions, make_durable

CHECKSUMS = "__checksums__"
RESERVED_KEYS = (CHECKSUMS, "__metadata__")

# Those that every release of safetensors has. Others are stored as bytes, in one more dimension.
PORTABLE_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}

_CHUNK_BYTES = 256 * CHECKED_BLOCK


def portable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in PORTABLE_DTYPES:
        return tensor
    return as_bytes(tensor).view(*tensor.shape, tensor.itemsize)


def write_data_file(path: Path, tensors: Mapping[str, torch.Tensor], like: Path) -> dict[str, Any]:
    """Writes portable, contiguous host tensors. Returns the file's entry in the manifest.

    The file gets the permissions of `like`, if that exists. safetensors' own writer could not put
    the checksums last.
    """
    widest_first = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so aligned
    header, checksums, crc32 = _header(widest_first), bytearray(), 0
    pieces = [np.frombuffer(header, np.uint8)]
    pieces += [as_bytes(tensor).numpy() for tensor in widest_first.values()]
    with path.open("xb") as file:
        copy_permissions(like, path)
        for chunk in _copied_chunks(pieces):
            file.write(chunk)
            checksums += checksum_blocks(chunk)
            crc32 = zlib.crc32(chunk, crc32)
        checked = file.tell()
        file.write(checksums)
    make_durable(path)
    return {
        "bytes": checked + len(checksums),
        "crc32": zlib.crc32(checksums, crc32),
        "header_crc32": zlib.crc32(header),
        "checksums": {"offset": checked, "crc32": zlib.crc32(checksums)},
    }


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """That of a large file is padded to whole blocks, so that fewer rows straddle two."""
    entries: dict[str, object] = {}
    end = 0
    for key, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        dtype = PORTABLE_DTYPES[tensor.dtype]
        entries[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    longest = len(json.dumps(entries)) + 128  # with the length before it, and the last entry
    length = longest + -longest % (CHECKED_BLOCK if end >= _CHUNK_BYTES else 8)
    size = 4 * -(-(length + end) // CHECKED_BLOCK)
    entries[CHECKSUMS] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
    text = json.dumps(entries).encode().ljust(length - 8)
    return len(text).to_bytes(8, "little") + text


def _copied_chunks(pieces: Iterable[np.ndarray]) -> Iterator[memoryview]:
    """Copies, so that the checksums fit the file even if a row is written through a view."""
    chunk, filled = np.empty(_CHUNK_BYTES, np.uint8), 0
    for piece in pieces:
        while len(piece):
            count = min(len(piece), len(chunk) - filled)
            chunk[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], filled + count
            if filled == len(chunk):
                yield chunk.data
                filled = 0
    yield chunk[:filled].data
