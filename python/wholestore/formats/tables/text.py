"""Delimited text as a table."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wholestore.errors import InvalidValueError
from wholestore.formats.source import naming_part
from wholestore.formats.tables.cells import Cells
from wholestore.formats.tables.fields import filled, is_number, shown
from wholestore.formats.tables.table import FileTable, TextOptions, shares
from wholestore.formats.text import layout, splitting
from wholestore.formats.text.header import IsHeader
from wholestore.formats.text.lines import LineBlock, TextFile
from wholestore.formats.text.splitting import BadRow, TextRow

_REMARK_OR_ROW = re.compile(r"^[ \t]*[#%]\w.*", re.MULTILINE)


class TextTable(FileTable):
    format = "text"

    def __init__(
        self, paths: Sequence[Path], options: TextOptions, is_header: IsHeader, words: bool
    ) -> None:
        """Of several parts, the first with rows tells the layout."""
        for index, path in enumerate(paths):
            self._first = index
            with naming_part(path, paths):
                file = TextFile(path, options.encoding)
                self._layout = found = layout.find_layout(file, options, is_header, words)
            if found.rows:
                break
        self.paths, self._options = paths, options
        self.remark = f", in {file.encoding}" * (file.encoding != "utf-8")
        self.first_row = found.rows[0].fields if found.rows else []
        sample = [row.fields for row in found.rows if len(row.fields) >= found.width]
        width = max(found.width, len(found.names or ()), *(filled(r[: found.most]) for r in sample))
        super().__init__(width, found.names, sample, found.complete and len(paths) == 1)

    @property
    def first_line(self) -> int:
        return self._layout.skipped + 1

    def skip_first_row(self) -> None:
        del self._layout.rows[0]
        self._layout.skipped = self._layout.rows[0].offset

    def blocks(self, columns: Sequence[int], part: int, parts: int) -> Iterator[list[Cells]]:
        numbers = (field for row in self.sample for field in row if is_number(field))
        three_decimals = all(field[-4:-3] in (".", ",") for field in numbers)
        begins_with_words = self.width > 0 and self.holds_strings(0)
        for index, first, end in shares([p.stat().st_size for p in self.paths], part, parts):
            with naming_part(path := self.paths[index], self.paths):
                file = TextFile(path, self._options.encoding)
                skipped = self._layout.skipped if index == self._first else self._skipped_in(file)
            for block in _named(path, self.paths, file.blocks(skipped, first, end)):
                try:
                    if begins_with_words:
                        self._refuse_remarks_like_rows(block.text)
                    found = self._split(block.text, columns) if self.width else [[]]
                except BadRow as error:
                    line = self._line(path, block, error.offset)
                    raise InvalidValueError(f"{line}: {error}") from None
                if len(found[0]):
                    where = functools.partial(self._line_of_row, path, block)
                    yield [Cells(values, where, True, three_decimals) for values in found]

    def _skipped_in(self, file: TextFile) -> int:
        """Another part may repeat the header."""
        text, _ = layout.without_lone_quote(layout.first_lines(file, self._options)[0])
        rows = layout.first_rows(text, self._layout.separator)
        for row in rows[: self._layout.skipped] if self.names else ():
            names = row.fields[: filled(row.fields)]
            if names == self.names:
                return row.offset + row.text.count("\n") + 1
            if sorted(names) == sorted(self.names or ()):
                raise InvalidValueError(f"its columns are {names}, and those before {self.names}")
        return self._options.skip_rows or 0

    def _split(self, text: str, wanted: Sequence[int]) -> list[pa.Array]:
        separator = self._layout.separator
        plain = splitting.without_remarks(text, separator)
        columns = splitting.even_columns(plain, separator, self._layout.most, wanted)
        if columns is not None and not _has_blank_row(columns):
            return columns
        rows = [self._padded(row) for row in self._rows_of(text)]
        return [pa.array([row[index] for row in rows], pa.string()) for index in wanted]

    def _rows_of(self, text: str) -> list[TextRow]:
        separator = self._layout.separator
        plain = splitting.without_remarks(text, separator)
        return splitting.rows_of(plain, separator, keep_empty_quotes=self.width == 1)

    def _padded(self, row: TextRow) -> list[str]:
        width, most = self._layout.width, self._layout.most
        if len(row.fields) < width or any(row.fields[most:]):
            cause = f"has {filled(row.fields)} fields, and other rows have {width}"
            cause += "; it may leave a quote open" * ("\n" in row.text)
            if re.fullmatch(r"\(\d+ rows?\)", row.text.strip()):
                cause = "is psql's footer; delete that line, or export with `psql --csv`"
            raise BadRow(f"{shown(row.text)} {cause}", row.offset)
        return row.fields + [""] * (most - len(row.fields))

    def _refuse_remarks_like_rows(self, text: str) -> None:
        for remark in _REMARK_OR_ROW.finditer(text) if "#" in text or "%" in text else ():
            (row,) = splitting.rows_of(remark[0].replace('"', ""), self._layout.separator)
            if filled(row.fields) == self._layout.width:
                raise BadRow(
                    f"{shown(remark[0])} may be a comment or a row; put the id in quotes, or a "
                    "space after the comment's mark",
                    text.count("\n", 0, remark.start()),
                )

    def _line_of_row(self, path: Path, block: LineBlock, row: int) -> str:
        return self._line(path, block, self._rows_of(block.text)[row].offset)

    def _line(self, path: Path, block: LineBlock, offset: int) -> str:
        return f"{f'{path.name}, ' * (len(self.paths) > 1)}line {block.first_line() + offset}"


def rows_of_numbers(path: Path, options: TextOptions) -> Iterator[np.ndarray]:
    """Each line, however long. Those above the first with a number are a title or a header."""
    file = TextFile(path, options.encoding)
    separator = layout.separator_of(layout.first_lines(file, options)[0], options)
    begun, header = False, options.header
    for block in file.blocks(options.skip_rows or 0, 0, file.size):
        for offset, line in enumerate(splitting.without_remarks(block.text, separator).split("\n")):
            if not line.strip(f" \t{separator}"):
                continue
            place = functools.partial(_line_in, block, offset)
            cells = Cells(splitting.as_one_column(line, separator), place, True)
            begun = begun or bool(np.isfinite(cells.measures()[0]))
            if begun and not header:
                yield cells.numbers()
            header = False


def _line_in(block: LineBlock, offset: int, _: int) -> str:
    return f"line {block.first_line() + offset}"


def _named(path: Path, paths: Sequence[Path], blocks: Iterator[LineBlock]) -> Iterator[LineBlock]:
    with naming_part(path, paths):
        yield from blocks


def _has_blank_row(columns: list[pa.Array]) -> bool:
    """Or one that may be so, as far as these columns tell."""
    blank = None
    for column in columns:
        empty = pc.equal(pc.binary_length(column), 0)
        blank = empty if blank is None else pc.and_(blank, empty)
        if blank.true_count == 0:
            return False
    return True
