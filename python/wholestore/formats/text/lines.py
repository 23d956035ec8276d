"""A text file in blocks of whole lines, of which each rank takes one run."""

import codecs
import functools
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, AnyStr, NamedTuple

import pyarrow as pa
from bs4 import UnicodeDammit

from wholestore.errors import InvalidValueError

BLOCK_BYTES = 2**21
MAX_LINE_BYTES = 2**24
_START_BYTES = 2**20
_LINES_OF_A_CELL = 1000
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}


class LineBlock(NamedTuple):
    text: str  # every line ends in "\n", but perhaps the file's last
    first_line: Callable[[], int]  # which may have to read all that lies before


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.size = path, path.stat().st_size
        with path.open("rb") as file:
            mark = file.read(8)
        self._compression = next((v for k, v in _COMPRESSIONS.items() if mark.startswith(k)), None)
        with self._bytes() as (stream, _):
            start = stream.read(_START_BYTES) + stream.readline(MAX_LINE_BYTES)
        whole_units = start + b"\0" * (len(start) % 2) or b"\n"
        self.encoding = _known(encoding) if encoding is not None else _encoding_of(whole_units)
        if "\0" in start[: 2**16].decode(self.encoding, "ignore"):
            raise InvalidValueError(
                "it is neither text, Parquet, .npy nor .npz; if it is an archive, unpack it first, "
                "and if it is UTF-16 without its mark, pass encoding='utf-16-le'"
            )
        # Whether a row begins after every byte "\n", and nowhere else.
        self._seekable = not (
            self._compression
            or b"\0" in start
            or b"\r" in start[:-1].replace(b"\r\n", b"")
            or (b'"' in start and any(line.count(b'"') % 2 for line in start.split(b"\n")))
        )

    def start(self, lines: int, skipped: int = 0) -> tuple[str, bool]:
        """So many lines beside remarks, or fewer if they are long, and whether that is all.

        The lines that are skipped are left empty.
        """
        found, size = list[str](), 0
        with self._text() as (file, _):
            while len(found) < skipped and _rest_of_line(file):
                found.append("\n")
            while lines > 0 and size < MAX_LINE_BYTES and (line := _rest_of_line(file)):
                found.append(line)
                size += len(line)
                lines -= line[0] not in "#%\n"
            return _with_cell_closed("".join(found), file), not file.read(1)

    def blocks(self, skipped: int, first: int, end: int) -> Iterator[LineBlock]:
        """The lines after the first `skipped` that go with the bytes from `first` to `end`."""
        read = self._blocks_by_offset if self._seekable else self._blocks_in_turn
        return read(skipped, first, end)

    def _blocks_in_turn(self, skipped: int, first: int, end: int) -> Iterator[LineBlock]:
        with self._text() as (file, raw):
            _skip(file, skipped)
            line, offset = skipped + 1, 0
            while offset < end and (text := file.read(BLOCK_BYTES) + _rest_of_line(file)):
                text = _with_cell_closed(text, file)
                if offset >= first:
                    yield LineBlock(text, functools.partial(int, line))
                line, offset = line + text.count("\n"), min(raw.tell(), self.size - 1)

    def _blocks_by_offset(self, skipped: int, first: int, end: int) -> Iterator[LineBlock]:
        """A line belongs to the run in which it begins."""
        with self.path.open("rb") as file:
            _skip(file, skipped)
            if first > file.tell():
                file.seek(first - 1)
                _rest_of_line(file)
            while (offset := file.tell()) < end:
                raw = file.read(min(BLOCK_BYTES, end - offset) - 1) + _rest_of_line(file)
                if not raw:
                    raise InvalidValueError("it was cut short during the read")
                if b"\r" in raw:
                    raw = raw.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                with self._decoding():
                    text = raw.decode(self.encoding)
                yield LineBlock(text, functools.partial(self._line_at, offset))

    def _line_at(self, offset: int) -> int:
        with self.path.open("rb") as file:
            sizes = (min(BLOCK_BYTES, offset - done) for done in range(0, offset, BLOCK_BYTES))
            return 1 + sum(file.read(size).count(b"\n") for size in sizes)

    @contextmanager
    def _bytes(self) -> Iterator[tuple[IO[bytes], Any]]:
        """The unpacked bytes, and the file that they come from."""
        with self.path.open("rb") as raw:
            yield io.BufferedReader(pa.input_stream(raw, self._compression)), raw

    @contextmanager
    def _text(self) -> Iterator[tuple[IO[str], Any]]:
        with self._bytes() as (stream, raw), self._decoding():
            yield io.TextIOWrapper(stream, self.encoding), raw

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            start = getattr(error, "start", 0)
            near = getattr(error, "object", b"")[max(start - 20, 0) : start + 10]
            other = "windows-1252" if self.encoding == "utf-8" else "shift-jis"
            raise InvalidValueError(
                f"{near!r} is not {self.encoding}; name the file's encoding, such as "
                f"encoding={other!r}"
            ) from None


def _encoding_of(start: bytes) -> str:
    """Another than these would be a guess. Strict decoding then asks the user."""
    found = UnicodeDammit(start, user_encodings=["utf-8", "windows-1252"]).original_encoding or ""
    return found if found.startswith(("utf-16", "utf-32", "windows-1252")) else "utf-8"


def _known(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise InvalidValueError(f"{encoding!r} is no encoding, such as utf-8 or cp1252") from None


def _skip(file: IO[AnyStr], lines: int) -> None:
    while lines and _rest_of_line(file):
        lines -= 1


def _rest_of_line(file: IO[AnyStr]) -> AnyStr:
    line = file.readline(MAX_LINE_BYTES)
    if len(line) == MAX_LINE_BYTES:
        raise InvalidValueError(f"it has a line of more than {MAX_LINE_BYTES} bytes")
    return line


def _with_cell_closed(text: str, file: IO[str]) -> str:
    """The text, and the rest of a quoted cell that goes on in the next lines."""
    lines, quotes = [text], text.count('"')
    while quotes % 2 and len(lines) < _LINES_OF_A_CELL and (line := _rest_of_line(file)):
        lines.append(line)
        quotes += line.count('"')
    return "".join(lines)
