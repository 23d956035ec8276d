"""The files of `from_files` in a checkpoint, which change if their user overwrites the original.

Reading 50 GB at every load would be too slow. So a file is trusted while its inode and its time of
modification are those of the save, or of an earlier full check. Any other is read in full, once.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from wholestore.errors import InvalidValueError
from wholestore.filesystem import crc32_of
from wholestore.table.shards.paged.base import sample_checksum

CHECKED = "wholestore.checked"  # beside the manifest, with a line for each file that has passed
SPAN_BYTES = 2**28  # each has a checksum, so that the ranks can share one file's reading

# Those that this process knows, by the file's name in checkpoints and the span's number.
_checksums: defaultdict[str, dict[int, int]] = defaultdict(dict)


def own_checksums(
    name: str, source: Path, turn: int, ranks: int, check_unchanged: Callable[[], None]
) -> list[tuple[int, int]]:
    """For a save: those of every `ranks`-th span from `turn` on. Only the first save reads them."""
    spans, known = _spans(source.stat().st_size)[turn::ranks], _checksums[name]
    read = {span: _checksum(source, span) for span in spans if span not in known}
    check_unchanged()
    known |= read
    return [(span, known[span]) for span in spans]


def is_trusted(path: Path, entry: Mapping[str, Any]) -> bool:
    status = path.stat()
    if [status.st_ino, status.st_mtime_ns] == entry["original"]:
        return True
    with suppress(OSError):
        return _line(path, status) in (path.parent.parent / CHECKED).read_bytes().splitlines()
    return False


def trust(path: Path, status: os.stat_result) -> None:
    """In a folder that cannot be written to, every load checks the file again."""
    with suppress(OSError), (path.parent.parent / CHECKED).open("ab") as file:
        file.write(_line(path, status) + b"\n")


def check(path: Path, entry: Mapping[str, Any], turn: int, ranks: int) -> os.stat_result | None:
    """For a load. If the file had to be read, returns what to `trust` once all ranks pass."""
    status, trusted = path.stat(), is_trusted(path, entry)
    if not trusted:
        verify(path, entry, turn, ranks)
    elif turn == 0:
        _verify_sample(path, entry)
    _checksums[path.name] |= dict(enumerate(entry.get("span_crc32s", ())))
    return None if trusted else status


def verify(path: Path, entry: Mapping[str, Any], turn: int = 0, ranks: int = 1) -> None:
    """Reads every `ranks`-th span from `turn` on."""
    if turn == 0:
        _verify_sample(path, entry)
    if "span_crc32s" not in entry:  # then only a hard link shows that it was written to
        status, (inode, modified) = path.stat(), entry["original"]
        return _require_same(status.st_ino != inode or status.st_mtime_ns == modified)
    for span in _spans(entry["bytes"])[turn::ranks]:
        _require_same(_checksum(path, span) == entry["span_crc32s"][span])


def _verify_sample(path: Path, entry: Mapping[str, Any]) -> None:
    with path.open("rb", buffering=0) as file:
        _require_same(sample_checksum(file.fileno()) == entry["sample_crc32"])


def _require_same(is_same: bool) -> None:
    if not is_same:
        raise InvalidValueError(
            "it is damaged, or it is a hard link to a file of from_files that was overwritten "
            "after the save, or a copy of such a link; replace it with a copy of the old file"
        )


def _spans(size: int) -> range:
    return range(-(-size // SPAN_BYTES))


def _checksum(path: Path, span: int) -> int:
    return crc32_of(path, span * SPAN_BYTES, SPAN_BYTES)


def _line(path: Path, status: os.stat_result) -> bytes:
    return f"{path.name} {status.st_ino} {status.st_mtime_ns}".encode()
