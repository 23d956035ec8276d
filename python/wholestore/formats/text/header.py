"""Which of a text's first rows are a title, a header and values."""

import re
from collections.abc import Callable

from wholestore.errors import InvalidValueError
from wholestore.formats.roles.column_names import names_a_role
from wholestore.formats.tables.fields import filled, is_missing, is_number, is_word, shown
from wholestore.formats.text.splitting import TextRow

# Is asked about the first row, and given the others, where no column holds numbers.
IsHeader = Callable[[list[str], list[list[str]]], bool]

_YEAR = re.compile(r"(19|20)\d\d")


def find_start(
    rows: list[TextRow],
    width: int,
    header: bool | None,
    is_header: IsHeader,
    words: bool,
    between_spaces: bool,
) -> tuple[int, bool]:
    """The first row of values, and whether the one before is a header. Others are a title."""
    later = [row.fields for row in rows[len(rows) // 2 :] if len(row.fields) >= width]
    numeric = [
        column
        for column in range(width)
        if 2 * sum(is_number(fields[column]) for fields in later) >= len(later)
        and not (words and _has_word_after_number(rows, column))
    ]

    def numbers(row: TextRow) -> list[bool]:
        return [column < len(row.fields) and is_number(row.fields[column]) for column in numeric]

    def fits(row: TextRow) -> bool:
        return filled(row.fields) >= width

    # Gaps in the first rows must not hide a header that is plain to see.
    top = next(index for index, row in enumerate(rows) if fits(row))
    fields, below = rows[top].fields, [row.fields for row in rows[top + 1 :]]
    in_words = all(_YEAR.fullmatch(field) for field in fields if is_number(field))
    in_words = in_words and not is_number(fields[0]) and filled(fields) == width
    if header is not False and in_words and not (below and names_a_role(below[0][:width])):
        if names_a_role(fields) and (header or is_header(fields, below)):
            return top + 1, True
        if (
            header
            and below
            and below[0][0]
            and any(not is_word(field) for field in below[0][:width])
        ):
            return top + 1, True

    if not numeric:
        first = next(index for index, row in enumerate(rows) if filled(row.fields) == width)
        if header is None:
            below = [row.fields for row in rows[first + 1 :]]
            header = is_header(rows[first].fields, below) or _refuse_unless_values(rows[first:])
        while not header and first and _has_gaps_at_end(rows[first - 1], rows[first]):
            first -= 1
        return first + header, header

    first = next((index for index, row in enumerate(rows) if all(numbers(row))), len(rows))
    # Rows with a gap or a word in a column of numbers may lie between the header and that one.
    while first > 1 and fits(rows[first - 2]) and _is_like(rows[first - 1], rows[first:], numeric):
        first -= 1
    if first > 0 and header is not False:
        last = rows[first - 1]
        unnamed = last.fields[:width] == ["", *map(str, range(width - 1))]  # as pandas writes
        names = not any(numbers(last)) and not is_number(last.fields[0])
        if fits(last) and (unnamed or names or header) and sum(map(fits, rows[:first])) <= 3:
            if first > 1 and fits(rows[first - 2]) and not between_spaces:
                _refuse_two_headers(rows[first - 2], last)
            return first, True
        # The last name may stand for all further columns.
        if names and 1 < filled(last.fields) < width:
            if names_a_role(last.fields) and not between_spaces:
                return first, True
            if header:
                raise InvalidValueError(
                    f"line {last.offset + 1}: {shown(last.text)} has fewer fields than the rows; "
                    f"pass skip_rows={last.offset} if it is the header, and "
                    f"skip_rows={last.offset + 1} if the next row is"
                )
    if header:
        return first + 1, True
    # A row that is partly numbers is no title. It is taken for values, to be refused as such.
    for index, row in enumerate(rows[:first]):
        longer = header is False and fits(row) and any(map(is_number, row.fields))
        doubtful = longer or filled(row.fields) == width
        if doubtful or is_number(row.fields[0]):
            if words and row.offset + 1 < rows[min(index + 1, len(rows) - 1)].offset:
                raise InvalidValueError(
                    f"line {row.offset + 1}: {shown(row.text)} may be a title; pass skip_rows="
                    f"{row.offset + 1} if so, and else skip_rows={row.offset} and header=False"
                )
            names = header is None and index + 1 < first and not any(map(is_number, row.fields))
            names = names and any(map(is_number, rows[index + 1].fields))
            return index + names, names
    return first, False


def _has_gaps_at_end(row: TextRow, below: TextRow) -> bool:
    """Such a row holds values, and is no title."""
    adjacent = row.offset + 1 == below.offset and len(row.fields) == len(below.fields)
    return adjacent and filled(row.fields) > 1


def _refuse_two_headers(upper: TextRow, lower: TextRow) -> None:
    if upper.offset + 1 == lower.offset and not names_a_role(lower.fields):
        raise InvalidValueError(
            f"line {lower.offset} and the next may each be the header; for {shown(lower.text)}, "
            f"pass skip_rows={lower.offset}, and else skip_rows={upper.offset} and header=True"
        )


def _is_like(row: TextRow, below: list[TextRow], numeric: list[int]) -> bool:
    """Whether a row that is not all numbers where the others are holds values even so."""
    if not row.fields[0]:
        return False  # pandas does not name its index
    for column, field in enumerate(row.fields):
        if column in numeric:
            if is_number(field) or (field and is_missing(field)):
                return True
        elif field and any(_pattern(field) in map(_pattern, r.fields[column:][:1]) for r in below):
            return True
    return False


def _pattern(field: str) -> str:
    return re.sub(r"\d+", "0", field)


def _has_word_after_number(rows: list[TextRow], column: int) -> bool:
    kinds = [is_number(row.fields[column]) for row in rows if column < len(row.fields)]
    return kinds != sorted(kinds)


def _refuse_unless_values(rows: list[TextRow]) -> bool:
    """A first row holds values if one of them comes again, or another of the same pattern."""
    first, others = rows[0].fields, {field for row in rows[1:] for field in row.fields}
    patterns = set(map(_pattern, others))
    if not any(field in others or _pattern(field) in patterns for field in first if field):
        raise InvalidValueError(
            f"line {rows[0].offset + 1}: {shown(', '.join(first))} may be a header or the first "
            "row; pass header=True or header=False"
        )
    return False
