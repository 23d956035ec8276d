"""Telling a text file's separator, names and first row from its first lines."""

import itertools
import re
import statistics
from contextlib import suppress
from dataclasses import dataclass

from wholestore.checks import MAX_ROWS, whole_number
from wholestore.errors import InvalidValueError
from wholestore.formats.roles.column_names import directed_ends
from wholestore.formats.tables.fields import filled, is_number, shown
from wholestore.formats.tables.table import SAMPLE_ROWS, TextOptions
from wholestore.formats.text import splitting
from wholestore.formats.text.header import IsHeader, find_start
from wholestore.formats.text.lines import TextFile
from wholestore.formats.text.splitting import SPACES, BadRow, TextRow


@dataclass
class TextLayout:
    separator: str
    width: int  # the fields that a row must have
    most: int  # and may have
    names: list[str] | None
    skipped: int  # the lines before the first row
    rows: list[TextRow]  # the first ones
    complete: bool  # whether those are all


def find_layout(
    file: TextFile, options: TextOptions, is_header: IsHeader, words: bool
) -> TextLayout:
    """With `words`, values may be words, so numbers among them say nothing of the rows before."""
    text, complete = first_lines(file, options)
    unquoted, line = without_lone_quote(text)
    if line is not None:  # which is harmless in a title, and a fault in a row
        with suppress(InvalidValueError):
            layout = _layout_of(unquoted, complete, options, is_header, words)
            if layout.rows and line < layout.skipped:
                return layout
    return _layout_of(text, complete, options, is_header, words)


def first_lines(file: TextFile, options: TextOptions) -> tuple[str, bool]:
    """With empty ones in place of those to skip, and whether they are all."""
    skipped = whole_number("skip_rows", options.skip_rows or 0, 0, MAX_ROWS)
    return file.start(SAMPLE_ROWS, skipped)


def separator_of(text: str, options: TextOptions) -> str:
    if options.separator is None:
        return splitting.find_separator(text)
    return splitting.checked_separator(options.separator)


def without_lone_quote(text: str) -> tuple[str, int | None]:
    """If just one line leaves a quote open: the text without that line's quotes, and the line."""
    lines = text.split("\n")
    odd = [index for index, line in enumerate(lines) if line.count('"') % 2]
    if len(odd) != 1:
        return text, None
    lines[odd[0]] = lines[odd[0]].replace('"', "")
    return "\n".join(lines), odd[0]


def first_rows(text: str, separator: str) -> list[TextRow]:
    try:
        return splitting.rows_of(splitting.without_remarks(text, separator), separator)
    except BadRow as error:
        raise InvalidValueError(f"line {error.offset + 1}: {error}") from None


def _layout_of(
    text: str, complete: bool, options: TextOptions, is_header: IsHeader, words: bool
) -> TextLayout:
    separator, header = separator_of(text, options), options.header
    rows = first_rows(text, separator)
    if not rows:
        return TextLayout(separator, 0, 0, None, 0, [], complete)
    later = rows[len(rows) // 2 :]  # past any title
    # Of two widths that are equally common, the earlier is right.
    width = statistics.mode(filled(row.fields) for row in later)
    if len(rows) == 2 and is_number(rows[0].fields[0]):
        width = filled(rows[0].fields)
    top = next((row.fields for row in rows if filled(row.fields) > 1), [])
    if filled(top) > width and all(len(row.fields) == len(top) for row in later):
        width = filled(top)  # its last columns are mostly empty
    if header is not False and _has_row_names(rows, width):
        rows[0].fields.insert(0, "")
    if header is not False:
        rows = _without_units(rows, width)
    if options.skip_rows is not None and header is not None:
        first, has_header = int(header), header
    else:
        first, has_header = find_start(rows, width, header, is_header, words, separator == SPACES)
        if options.skip_rows is not None and first > has_header:
            has_header = header or is_header(rows[0].fields, [row.fields for row in rows[1:]])
            first = int(has_header)

    names = rows[first - 1].fields if has_header else None
    skipped = rows[first].offset if first < len(rows) else text.count("\n") + 1
    if names and header is None and separator == SPACES and _is_title(names, rows[first:]):
        if directed_ends(names):
            raise InvalidValueError(
                f"line {rows[first - 1].offset + 1}: {shown(rows[first - 1].text)} names the ends, "
                "but the rows have fewer fields; to pass over it as a title, pass header=False"
            )
        names = None
    elif names is None and header is None and skipped:
        above = text.split("\n", skipped)[skipped - 1].lstrip("\ufeff \t")
        if above.startswith(("#", "%")):
            names = _names_in_remark(above.lstrip("#% \t"), separator, width)
        elif first == 1 and _may_name_one_column(rows, separator) and options.separator is None:
            raise InvalidValueError(
                f"line {skipped}: {shown(above)} may be a title, or the header of one column; if "
                "it is a title, pass header=False, and if not, separator='|'"
            )
    most = max(statistics.mode(len(row.fields) for row in later), filled(names or []))
    names = names and names[: filled(names)]
    return TextLayout(separator, width, most, names, skipped, rows[first:], complete)


def _is_title(words: list[str], rows: list[TextRow]) -> bool:
    """Between spaces, any sentence splits like a header, but into more names than columns."""
    columns = max((len(row.fields) for row in rows), default=len(words))
    return len(words) > columns and not directed_ends(words[:columns])


def _may_name_one_column(rows: list[TextRow], separator: str) -> bool:
    """One word above names that hold spaces, such as Ann Lee."""
    words = not any(is_number(field) for row in rows for field in row.fields)
    return separator == SPACES and len(rows[0].fields) == 1 and words


def _without_units(rows: list[TextRow], width: int) -> list[TextRow]:
    """They stand under the header, as in (kg), $ or a rule of dashes."""
    for index, (above, row) in enumerate(itertools.pairwise(rows[:10]), 1):
        if filled(above.fields) >= width:
            units = all(re.fullmatch(r"[^\w?]*|\[\D.*\]|\(\D.*\)", field) for field in row.fields)
            if units and width > 1 and not any(map(is_number, above.fields)):
                return rows[:index] + rows[index + 1 :]
    return rows


def _has_row_names(rows: list[TextRow], width: int) -> bool:
    """R names every column but the first, and puts the names and that column in quotes."""
    names = rows[0].fields
    in_quotes = rows[0].text.count('"') == 2 * len(names) and all(r.text[0] == '"' for r in rows)
    return in_quotes and len(names) == width - 1 > 1


def _names_in_remark(remark: str, separator: str, width: int) -> list[str] | None:
    found = first_rows(remark.replace('"', ""), separator)
    names = found[0].fields if found else []
    return names if len(names) == width and not any(map(is_number, names)) else None
