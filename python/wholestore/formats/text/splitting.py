"""Text as fields. CleverCSV finds the separator, and pyarrow splits."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import clevercsv
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from wholestore.errors import InvalidValueError
from wholestore.formats.tables.fields import shown

SPACES = " "  # as a separator, any run of spaces and tabs
MAX_COLUMNS = 2**15

_MARKS = ("\t", ",", ";", "|")
_SAMPLE_CHARACTERS = 2**16
_TWO_COLONS = re.compile(r"\d+::.*|[^\s,;|]+?::[^\s,;|]+?(::.*)?")  # as in MovieLens
_SPACED_IDS = re.compile(r"\s*\d+[ \t]+(?!\d{3}\t)\d+(\s.*)?")
_UNIT_SEPARATOR = "\x1f"  # stands for two colons
_QUOTED = r'"(?:[^"]|"")*+"'

# What a spreadsheet shows in place of a value, such as #REF!, is no remark.
_REMARK = re.compile(r'^(?:[ \t]*(?:%|#(?!N/A|[A-Z/0]+[!?]))|"# |// ).*', re.MULTILINE)
_REMARK_AT_END = re.compile(r'[ \t]+#(?:[ \t][^"\n]*)?$', re.MULTILINE)
# Between other separators, a name may hold " # ".
_REMARK_AFTER_NUMBER = re.compile(
    rf"((?:^|[,;|:\t])[-+.\d ]*\d){_REMARK_AT_END.pattern}", re.MULTILINE
)
_BLANK = re.compile(r'[\s,;|"]*')


class TextRow(NamedTuple):
    offset: int  # of its first line in the text
    fields: list[str]
    text: str


class BadRow(InvalidValueError):
    """A fault at a line of a block, whose place in the file only the caller knows."""

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message)
        self.offset = offset


def find_separator(text: str) -> str:
    """CleverCSV chooses among the marks that most rows have outside quotes."""
    plain = re.sub(rf"(?<![^\s,;|:]){_QUOTED}", "q", without_remarks(text, ","))
    lines = [line for line in plain.split("\n") if not _BLANK.fullmatch(line)]
    later = [line[:_SAMPLE_CHARACTERS] for line in lines[len(lines) // 2 :]]  # past any title
    if all(map(_TWO_COLONS.fullmatch, later)):
        return "::"
    marks = [mark for mark in _MARKS if 2 * sum(mark in line for line in later) >= len(later)]
    if not marks or _are_ids_between_spaces(later):
        return SPACES
    if marks[0] == "\t":  # which is hardly ever part of a value
        del marks[1:]
    elif marks[0] == "," and _has_decimal_commas(later):
        marks = marks[1:] or [",", SPACES]
    rows = [line for line in lines if any(mark in line for mark in marks)]
    marks = [mark for mark in marks if _splits_evenly(mark, rows)] or marks
    dialect = clevercsv.Detector().detect("\n".join(rows)[:_SAMPLE_CHARACTERS], delimiters=marks)
    chosen = dialect.delimiter if dialect and dialect.delimiter else marks[0]
    if rivals := [mark for mark in marks if mark != chosen and _splits_evenly(mark, later)]:
        named = " or ".join(f"separator={mark!r}" for mark in (chosen, *rivals))
        raise InvalidValueError(f"several separators fit {shown(later[0])}; choose with {named}")
    return chosen


def _splits_evenly(mark: str, lines: list[str]) -> bool:
    return len({line.count(mark) for line in lines}) == 1


def _are_ids_between_spaces(lines: list[str]) -> bool:
    """Then other marks lie in later columns, or the file mixes tabs with its spaces."""
    spaced = any(re.match(r"\s*\d+\t* ", line) for line in lines)
    return spaced and all(map(_SPACED_IDS.fullmatch, lines))


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether each lies in a number, among at least three fields or beside another mark."""
    rows = [re.split(r"[;|]| +", line.strip()) for line in lines]
    split = all(
        len(row) > 2 or re.search("[;|]", line) for row, line in zip(rows, lines, strict=True)
    )
    return split and all(re.fullmatch(r"[-+.\d]+,\d+", f) for row in rows for f in row if "," in f)


def checked_separator(separator: str) -> str:
    separator = {"\\t": "\t", "tab": "\t", "space": SPACES}.get(separator, separator)
    valid = isinstance(separator, str) and re.fullmatch(r"::|[\x01-\t -!#-~]", separator)
    if not valid:
        raise InvalidValueError(f"separator= takes one ASCII character or '::', not {separator!r}")
    return separator


def without_remarks(text: str, separator: str) -> str:
    """Every line stays in its place, and a remark leaves an empty one."""
    text = text.replace("\ufeff", "").replace("\x1a", "")
    if "#" in text or "%" in text or ("/" in text and "// " in text):
        text = _REMARK.sub("", text)
    if "#" in text and separator == SPACES:
        text = _REMARK_AT_END.sub("", text)
    elif "#" in text:
        text = _REMARK_AFTER_NUMBER.sub(r"\1", text)
    return text


def even_columns(
    text: str, separator: str, width: int, wanted: Sequence[int]
) -> list[pa.Array] | None:
    """The wanted columns as strings, if each line is empty or one row of `width` fields."""
    plain, delimiter = _with_one_delimiter(text, separator)
    columns, others = _split(plain, delimiter, width, wanted, every_line=False)
    quotes = plain.count('"') if '"' in plain else 0
    broken = quotes and (quotes % 2 or len(columns[0]) != plain.strip("\n").count("\n") + 1)
    return None if others or broken else columns


def rows_of(text: str, separator: str, keep_empty_quotes: bool = False) -> list[TextRow]:
    """The rows that are not blank, of any widths. One column writes a missing value as `""`."""
    plain, delimiter = _with_one_delimiter(text, separator)
    (lone,), others = _split(plain, delimiter, 1, [0], every_line=True, trim=False)
    lines, singles, numbered = plain.split("\n"), iter(lone), {r.number - 1: r for r in others}
    found, by_width, first = list[TextRow](), defaultdict[int, list[TextRow]](list), 0
    for number in range(len(lone) + len(others)):
        row = numbered.get(number)
        end = first + 1 + (next(singles).as_py() if row is None else row.text).count("\n")
        written = "\n".join(lines[first:end])
        if (end > first + 1 or end > len(lines)) and not _is_closed(written, delimiter):
            raise BadRow(f"{shown(lines[first])} leaves a quote open", first)
        if (width := 1 if row is None else row.actual_columns) > MAX_COLUMNS:
            raise BadRow(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}", first)
        if not _BLANK.fullmatch(written) or (keep_empty_quotes and written == '""'):
            found.append(TextRow(first, [], written))
            by_width[width].append(found[-1])
        first = end
    for width, rows in by_width.items():
        joined = "\n".join(row.text for row in rows)
        columns, _ = _split(joined, delimiter, width, range(width), every_line=False)
        for row, *fields in zip(rows, *(column.to_pylist() for column in columns), strict=True):
            row.fields.extend(fields)
    return [row._replace(text=row.text.replace(delimiter, separator)) for row in found]


def as_one_column(line: str, separator: str) -> pa.Array:
    """A row of numbers, however long."""
    plain, delimiter = _with_one_delimiter(line, separator)
    return _split(plain.rstrip(delimiter).replace(delimiter, "\n"), delimiter, 1, [0], True)[0][0]


def _split(
    text: str,
    delimiter: str,
    width: int,
    wanted: Sequence[int],
    every_line: bool,
    trim: bool = True,
) -> tuple[list[pa.Array], list[Any]]:
    """The wanted columns of the rows that have `width` fields, and the other rows."""
    data, names, others = (text + "\n").encode(), list(map(str, range(width))), list[Any]()

    def put_aside(row: Any) -> str:
        others.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values='"' in text,
            ignore_empty_lines=not every_line,
            invalid_row_handler=put_aside,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[index] for index in wanted],
        ),
    )
    columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
    if delimiter == _UNIT_SEPARATOR:
        columns = [pc.replace_substring(column, delimiter, "::") for column in columns]
    if trim and (not text.isascii() or any(s in text for s in " \t" if s != delimiter)):
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
    return columns, others


def _is_closed(row: str, delimiter: str) -> bool:
    """A quote that is left open would swallow the rows after it."""
    mark = re.escape(delimiter)
    cell = rf'(?:{_QUOTED}|(?!")[^{mark}\n]*)'
    return bool(re.fullmatch(rf"{cell}(?:{mark}{cell})*+", row))


def _with_one_delimiter(text: str, separator: str) -> tuple[str, str]:
    """pyarrow splits at every instance of one character, and sees quotes only beside one."""
    if separator == "::":
        text, separator = text.replace("::", _UNIT_SEPARATOR), _UNIT_SEPARATOR
    if separator != SPACES:
        if '"' in text and " " in text and ' "' in text:
            mark = re.escape(separator)
            text = re.sub(rf"(?m)(^|{mark}) *({_QUOTED}) *(?={mark}|$)", r"\1\2", text)
        return text, separator
    text = text.replace("\t", " ").replace("\xa0", " ")
    blank = np.frombuffer(text.encode(), np.uint8) <= ord(" ")
    if (blank[1:] & blank[:-1]).any():  # which is much faster than the searches below
        if '"' in text:
            text = re.sub(rf"((?<!\S){_QUOTED})| +", lambda found: found[1] or " ", text)
        while '"' not in text and "  " in text:
            text = text.replace("  ", " ")
        text = text.replace(" \n", "\n").replace("\n ", "\n")
    return text.strip(" "), separator
