"""The safetensors and .pt formats."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from wholestore.device.host import copy_into
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.source import ByteSource, Progress, Source, choose_key
from wholestore.formats.zip_members import StoredMember
from wholestore.table.front.arguments import as_tensor

# Pieces of a .pt file are read through one mapping, whose pages count as the process's memory.
_PIECES_PER_MAPPING = 4

_SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class SafetensorsFile:
    """The library checks it, but would copy each slice twice and does not tell where it lies."""

    def __init__(self, path: Path) -> None:
        self.path, self.keys = path, safetensors_keys(path)
        with path.open("rb") as raw:
            self._header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            self._start = raw.tell()

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._header[key]["shape"])

    def source(self, key: str, single_numbers: bool = False) -> ByteSource:
        """With `single_numbers`, an array without dimensions counts as one row."""
        entry, shape = self._header[key], self.shape(key)
        if not shape and not single_numbers:
            raise InvalidValueError(f"{key} is a single number, which has no rows")
        if (dtype := _SAFETENSORS_DTYPES.get(entry["dtype"])) is None:
            raise InvalidTypeError(f"{key} holds {entry['dtype']}, for which torch has no dtype")
        if entry["dtype"] == "F4":  # torch counts pairs
            shape = (*shape[:-1], shape[-1] // 2)
        offset = self._start + entry["data_offsets"][0]
        return ByteSource(self.path, dtype, shape or (1,), offset, name=key)


def safetensors_keys(path: Path) -> list[str]:
    # For torch, the library maps the file writable, which Linux refuses past its memory's size.
    with safe_open(path, "numpy") as file:
        return list(file.keys())


def pt_keys(path: Path) -> list[str] | None:
    """None for a single tensor, which has no name."""
    saved = _unpickle(path)
    return [name for name, _ in _named_tensors(saved)] if isinstance(saved, Mapping) else None


def pt_value(path: Path, key: str) -> Any:
    saved = _unpickle(path)
    return saved.get(key) if isinstance(saved, Mapping) else None


def open_safetensors(path: Path, key: str | None) -> ByteSource:
    file = SafetensorsFile(path)
    return file.source(choose_key(file.keys, key))


@dataclass
class PickledSource(Source):
    key: str | None = None

    def read(self, first: int, target: torch.Tensor, progress: Progress) -> None:
        self.verify()
        whole, mapped = None, zipfile.is_zipfile(self.path)
        for index, (row, piece) in enumerate(self.pieces(first, target)):
            if whole is None or (mapped and index % _PIECES_PER_MAPPING == 0):
                whole = _load(self.path, self.key)
            copy_into(piece, whole[row : row + len(piece)])
            progress(piece.numel())


def open_pt(path: Path, key: str | None) -> Source:
    tensor = _load(path, key)
    # torch does not say which member holds a tensor, so it is taken to be any of that size.
    size = tensor.untyped_storage().nbytes()
    members = _members(path, lambda info: info.file_size == size)
    return PickledSource(path, tensor.dtype, tuple(tensor.shape), key, members=members)


def _members(path: Path, chosen: Callable[[zipfile.ZipInfo], bool]) -> list[StoredMember]:
    """Those with a checksum, which torch writes unless it is told not to, and never reads."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        stored = [i for i in archive.infolist() if i.CRC and i.compress_type == zipfile.ZIP_STORED]
    return [StoredMember.of(path, info) for info in stored if chosen(info)]


def _unpickle(path: Path) -> Any:
    for member in _members(path, lambda info: info.filename.endswith("/data.pkl")):
        member.verify()
    try:
        return torch.load(
            path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
        )
    except pickle.UnpicklingError as error:
        raise InvalidValueError(
            "it holds more than tensors and plain values, and is not unpickled, since that could "
            "run code; save the tensor alone, or of PyG's Data, data.to_dict()"
        ) from error


def _load(path: Path, key: str | None) -> torch.Tensor:
    saved = _unpickle(path)
    if isinstance(saved, Mapping):
        tensors = dict(_named_tensors(saved))
        saved = tensors[choose_key(list(tensors), key)]
    elif not isinstance(saved, torch.Tensor):
        raise InvalidTypeError(f"it holds a {type(saved).__name__}, not a tensor or a dict of them")
    elif key is not None:
        raise InvalidValueError("it holds one tensor without a name; leave out key=")
    if saved.dim() == 0:
        raise InvalidValueError("it holds a single number, which has no rows")
    return as_tensor("its array", saved)


def _named_tensors(
    saved: Mapping[Any, Any], prefix: str = ""
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in saved.items():
        if isinstance(value, Mapping):
            yield from _named_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor):
            yield f"{prefix}{name}", value
