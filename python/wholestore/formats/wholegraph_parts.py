"""WholeGraph's part files: raw rows with no header, named `{prefix}_part_{i}_of_{n}`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import torch

from wholestore.checks import whole_number
from wholestore.device.host import CPU, as_bytes
from wholestore.errors import FileError, InvalidValueError
from wholestore.filesystem import make_durable, replace_file
from wholestore.formats.open import PathLike, ReadOptions, as_path, open_source
from wholestore.formats.source import Source, naming
from wholestore.table.front.create import rows_per_chunk

MAX_PARTS = 65535
WEIGHT = "embedding_tensor"  # follows an embedding's prefix, as the name of each state does


class MissingPartError(FileError, InvalidValueError):
    """WholeGraph's callers expect a ValueError."""


def get_part_file_name(prefix: PathLike, part_id: int, part_count: int) -> str:
    """The path of one part file.

    Args:
        prefix: The start of the path.
        part_id: The part's number, from 0.
        part_count: How many parts there are.
    """
    return f"{os.fspath(prefix)}_part_{part_id}_of_{part_count}"


def get_part_file_list(prefix: PathLike, part_count: int) -> list[str]:
    """The paths of all part files, in order.

    Args:
        prefix: The start of the path.
        part_count: How many parts there are.
    """
    count = whole_number("the part count", part_count, 1, MAX_PARTS)
    return [get_part_file_name(prefix, part, count) for part in range(count)]


def open_parts(
    files: PathLike | Iterable[PathLike], dtype: torch.dtype, row_shape: Sequence[int]
) -> list[Source]:
    paths = [as_path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    for path in paths:
        if not path.exists():
            raise MissingPartError(f"{path} does not exist; check the prefix and the part count")
    return [open_source(path, ReadOptions(file_dtype=dtype, row_shape=row_shape)) for path in paths]


def count_rows(sources: Iterable[Source]) -> int:
    return sum(source.shape[0] for source in sources)


class Drafts:
    """Files that replace others only at `commit`. Leaving the block removes those that did not."""

    def __init__(self) -> None:
        self._drafts: dict[Path, Path] = {}

    @property
    def targets(self) -> list[str]:
        return list(map(str, self._drafts))

    def write(self, file: PathLike, pieces: Iterable[torch.Tensor]) -> None:
        """The pieces are rows, on any device and with any strides."""
        target = Path(os.path.realpath(as_path(file)))
        with naming(file):
            if target.exists() and not target.is_file():
                raise FileError("it is not a regular file")
            # Always the same name, so that the next save takes over what a killed one left.
            draft = self._drafts[target] = target.with_name(f".{target.name}.partial")
            with draft.open("wb") as stream:
                for rows in pieces:
                    for piece in rows.split(rows_per_chunk(rows[:1].nbytes)):
                        stream.write(as_bytes(piece.to(CPU).contiguous()).numpy().data)
            make_durable(draft)

    def commit(self) -> None:
        for target, draft in self._drafts.items():
            with naming(target):
                replace_file(draft, target)
        for folder in {target.parent for target in self._drafts}:
            with naming(folder):
                make_durable(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for draft in self._drafts.values():
            if os.path.isfile(draft):
                draft.unlink(missing_ok=True)
