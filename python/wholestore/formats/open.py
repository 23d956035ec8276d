"""Finding array files, and telling their formats by their contents."""

import glob
import json
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wholestore.checks import whole_number
from wholestore.errors import FileError, InvalidTypeError, InvalidValueError
from wholestore.formats.numpy_files import npz_keys, open_npy, open_npz, torch_dtype
from wholestore.formats.parquet_files import open_parquet
from wholestore.formats.source import ByteSource, Source, naming
from wholestore.formats.torch_files import open_pt, open_safetensors, pt_keys, safetensors_keys
from wholestore.memory.row_format import check_dtype

PathLike = str | os.PathLike[str]

MODEL_FILE, MODEL_INDEX = "model.safetensors", "model.safetensors.index.json"

_LEGACY_PT = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"
_OPTIONS = {
    ".npy": (),
    ".npz": ("key",),
    "safetensors": ("key",),
    ".pt": ("key",),
    "Parquet": ("columns",),
    "raw": ("file_dtype", "row_shape"),
}
_KEYS: dict[str, Callable[[Path], list[str] | None]] = {
    ".npz": npz_keys,
    ".pt": pt_keys,
    "safetensors": safetensors_keys,
}


@dataclass(frozen=True)
class ReadOptions:
    key: str | None = None
    columns: str | Sequence[str] | None = None
    file_dtype: Any = None
    row_shape: int | Sequence[int] | None = None


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"a path must be a string or a Path, not {path!r}")
    return Path(path).expanduser()


def find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """A list keeps its order. A glob's or a folder's files are in natural order, 2 before 10."""
    found: list[Path] = []
    single = isinstance(paths, str) or not isinstance(paths, Iterable)
    if not single and not isinstance(paths, Sequence | np.ndarray):
        raise InvalidTypeError(
            f"a {type(paths).__name__} of paths may come in any order; pass a list, or the glob "
            "itself, such as folder / '*.npy'"
        )
    for path in map(as_path, [paths] if single else paths):  # type: ignore[arg-type]
        if shards := shards_of_model(path):
            found += shards
        elif path.is_dir():
            found += _parts_in(path)
        elif path.exists() or not glob.has_magic(str(path)):
            found.append(path)
        elif matches := _matches(str(path)):
            found += matches
        else:
            raise FileError(f"no file matches {path}")
    if not found:
        raise InvalidValueError("the list of files is empty")
    return found


def keys_of(path: Path) -> list[str] | None:
    """The names of a file's arrays, if its format has names."""
    read = _KEYS.get(marked_format(path) or "")
    return read(path) if read else None


def open_source(path: Path, options: ReadOptions) -> Source:
    with naming(path):
        return open_array(path, options)


def open_array(path: Path, options: ReadOptions) -> Source:
    """The same, but its errors do not name the file."""
    kind = _format_of(path, raw=options.file_dtype is not None)
    for name, value in vars(options).items():
        if value is not None and name not in _OPTIONS[kind]:
            raise InvalidValueError(f"it is a {kind} file, which takes no {name}=")
    match kind:
        case ".npy":
            return open_npy(path)
        case ".npz":
            return open_npz(path, options.key)
        case "safetensors":
            return open_safetensors(path, options.key)
        case ".pt":
            return open_pt(path, options.key)
        case "Parquet":
            return open_parquet(path, options.columns)
    return _open_raw(path, options.file_dtype, options.row_shape)


def _matches(pattern: str) -> list[Path]:
    """Without hidden files, and the markers that Spark and Dask leave, such as _SUCCESS."""
    paths = map(Path, sorted(glob.glob(pattern, recursive=True), key=_natural_order))
    return [path for path in paths if path.suffix or not path.name.startswith("_")]


def shards_of_model(path: Path) -> list[Path]:
    """The weights of a folder that transformers wrote, or those that an index of such lists."""
    if (whole := path / MODEL_FILE).is_file() and (path / "config.json").is_file():
        return [whole]
    index = path / MODEL_INDEX if path.is_dir() else path
    if not (index.name.endswith(".safetensors.index.json") and index.is_file()):
        return []
    with naming(index):
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [index.parent / name for name in sorted(names, key=_natural_order)]


def _parts_in(folder: Path) -> list[Path]:
    parts = [
        path
        for path in _matches(f"{glob.escape(str(folder))}/**/*")
        if not (path.is_dir() or any(n.startswith("_") for n in path.relative_to(folder).parts))
    ]
    # Files that differ in more than numbers, such as x.npy and y.npy, are no parts of one table.
    if len({(re.match(r"\D*", path.stem)[0], path.suffix) for path in parts}) != 1:  # type: ignore[index]
        raise FileError(
            f"{folder}: it is a folder, but not one of numbered parts; name a file, or pass a glob "
            f"such as {folder / '*.npy'}"
        )
    return parts


def _natural_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", name, flags=re.ASCII)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def marked_format(path: Path, only_npy: bool = False) -> str | None:
    """The format whose mark the file begins with."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise FileError(f"it is {'a folder, ' * path.is_dir()}not a regular file")
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        return ".npy"
    if only_npy:
        return None
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            return ".pt"
        if names and not any(name.endswith(".npy") for name in names):
            raise InvalidValueError(
                "it is a workbook or a zip archive; save it as CSV, or unpack it"
            )
        return ".npz"
    if start.startswith(_LEGACY_PT):
        return ".pt"
    if start.startswith(b"PAR1\x15"):
        return "Parquet"
    if start[4:] == b"\0\0\0\0{":
        return "safetensors"
    return "Parquet" if start.startswith(b"PAR1") and path.suffix == ".parquet" else None


def _format_of(path: Path, raw: bool) -> str:
    # Raw numbers may begin with any short mark by chance, so there the name has to agree.
    raw = raw and path.suffix not in (".npz", ".pt", ".pth", ".safetensors", ".parquet")
    if kind := marked_format(path, only_npy=raw) or ("raw" if raw else None):
        return kind
    with path.open("rb") as file:
        start = file.read(2)
    if not start:
        raise InvalidValueError("it is empty")
    if start == b"\x1f\x8b":
        raise InvalidValueError("it is compressed with gzip; unpack it first")
    raise InvalidValueError(
        "it is not a .npy, .npz, safetensors, .pt or Parquet file; for raw binary, pass "
        "file_dtype= and row_shape="
    )


def _open_raw(path: Path, file_dtype: Any, row_shape: int | Sequence[int] | None) -> Source:
    if row_shape is None:
        raise InvalidValueError(
            "raw binary needs row_shape= too, such as [128], or [] for one value a row"
        )
    sizes = row_shape if isinstance(row_shape, Iterable) else [row_shape]
    shape = tuple(whole_number("each size in row_shape", size, 1) for size in sizes)
    if isinstance(file_dtype, torch.dtype):
        source = ByteSource(path, check_dtype(file_dtype), (0, *shape))
    else:
        try:
            dtype = np.dtype(file_dtype)
        except TypeError:
            raise InvalidTypeError(
                f"file_dtype must be a torch or NumPy dtype, not {file_dtype!r}"
            ) from None
        source = ByteSource(path, torch_dtype(dtype), (0, *shape), swapped=not dtype.isnative)
    rows, rest = divmod(size := path.stat().st_size, source.row_bytes)
    if rest:
        raise InvalidValueError(
            f"its {size} bytes are not a whole number of rows of {source.row_bytes} bytes; it is "
            "cut short, or file_dtype or row_shape is wrong"
        )
    source.shape = (rows, *shape)
    return source
