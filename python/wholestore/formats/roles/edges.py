"""Which columns are an edge's source, target and weight."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from wholestore.errors import InvalidValueError
from wholestore.formats.roles import column_names
from wholestore.formats.tables.fields import is_number
from wholestore.formats.tables.table import SAMPLE_ROWS, ColumnRef, TableHead

_WIDEST_LIST = 16
_BOUNDS = ({"start", "end"}, {"from", "to"})
_DATE = re.compile(r"(1[89]|2[01])\d\d(-\d\d-\d\d.*)?")
_AS_COLUMNS = "if its two rows are the sources and the targets, pass layout='columns'"
_AS_MATRIX = "if it is an adjacency matrix, pass layout='matrix'"


class EdgeRoles(NamedTuple):
    source: int
    target: int
    weight: int | None
    two_kinds: bool = False  # whether the names may be those of two kinds of node


def is_header(row: list[str], below: list[list[str]]) -> bool:
    if column_names.directed_ends(row) or column_names.user_and_item(row):
        return True
    ends = column_names.numbered_ends(row)
    return ends is not None and not any(row[i] in fields for i in ends for fields in below)


def edge_roles(
    table: TableHead,
    columns: Sequence[ColumnRef] | None,
    weight: ColumnRef | None,
    words: bool,
    aside: Collection[ColumnRef | None] = (),
) -> EdgeRoles:
    """With `words`, ids may be words. The columns `aside` have other roles."""
    weights = None if weight is None else column_names.find_column(weight, table)
    taken = {weights, *(column_names.find_column(c, table) for c in aside if c is not None)} - {
        None
    }
    numbered = (
        table.width - len(taken) > 2 and table.names and column_names.numbers_rows(table.names[0])
    )
    others = [index for index in range(int(bool(numbered)), table.width) if index not in taken]
    if columns is not None:
        source, target = (column_names.find_column(column, table) for column in columns)
        roles = EdgeRoles(source, target, weights)
    else:
        roles = _by_names(table, others, weights) or _by_values(table, others, weights, words)
    if roles.source == roles.target or taken & {roles.source, roles.target}:
        raise InvalidValueError("the source and the target must be different columns, of their own")
    return roles


def _by_names(table: TableHead, others: list[int], weight: int | None) -> EdgeRoles | None:
    names = (table.names or [])[: table.width]
    if ends := column_names.directed_ends(names):
        _refuse_times(table, *ends, others)
        return EdgeRoles(*ends, weight)
    if ends := column_names.user_and_item(names):
        if ends[0] > ends[1]:
            raise InvalidValueError(
                f"its names give no direction; choose with {_as_option(table, *sorted(ends))} or "
                f"{_as_option(table, *ends)}"
            )
        return EdgeRoles(*ends, weight, True)
    return EdgeRoles(*ends, weight) if (ends := column_names.numbered_ends(names)) else None


def refuse_header_like_ids(table: TableHead) -> None:
    """Such as gene1 and gene2, above gene7 and gene8."""
    if table.width == 2 and table.names and column_names.numbered_ends(table.names):
        pattern = re.sub(r"\d+", r"\\d+", re.escape(table.names[0]))
        if any(re.fullmatch(pattern, field) for field in table.column(0)):
            raise InvalidValueError(
                f"{', '.join(table.names)!r} may be a header or the first row; pass header=True "
                "or header=False"
            )


def _refuse_times(table: TableHead, start: int, end: int, others: list[int]) -> None:
    """Columns called start and end may bound an interval, with the ends elsewhere."""
    if {column_names.plain(str(table.title(index))) for index in (start, end)} not in _BOUNDS:
        return
    others = [i for i in others if i not in (start, end) and not table.holds_fractions(i)]
    if len(others) < 2 or not table.sample:
        return
    bounds = list(zip(table.column(start), table.column(end), strict=False))
    advice = f"choose the ends with columns=, such as {_as_option(table, *others[:2])}"
    found = f"{table.title(start)!r} and {table.title(end)!r}"
    if all(_DATE.fullmatch(a) and (not b or (_DATE.fullmatch(b) and a <= b)) for a, b in bounds):
        raise InvalidValueError(f"{found} hold times; {advice}")
    if all(a.isdecimal() and b.isdecimal() and int(a) <= int(b) for a, b in bounds):
        raise InvalidValueError(f"{found} may be the ends, or times; {advice}")


def _by_values(table: TableHead, others: list[int], weight: int | None, words: bool) -> EdgeRoles:
    if len(others) < 2:
        raise InvalidValueError(
            f"an edge needs a source and a target, but there is {len(others)} column for them"
        )
    first, second, *rest = others
    titles = [table.title(index) for index in range(min(table.width, 20))]
    two_kinds = bool(table.names) and not column_names.of_one_kind(
        *(str(titles[i]) for i in others[:2])
    )
    if not rest:
        return EdgeRoles(first, second, weight, two_kinds)
    shape_advice = _other_layouts(table) if len(others) == table.width else ""
    if table.sample and _is_triple(table, *others[:3]):
        return EdgeRoles(first, rest[0], weight)
    unnamed, fractions = table.names is None, [table.holds_fractions(i) for i in others[:20]]
    weighted = fractions[2] and not any(fractions[:2]) and (unnamed or all(fractions[2:]))
    if weighted and _AS_MATRIX not in shape_advice:
        return EdgeRoles(first, second, weight, two_kinds)

    likely = [i for i in others[:20] if column_names.ends_in_id(str(table.title(i)))][:2]
    if unnamed and table.sample and not fractions[2]:
        third = table.column(rest[0])
        if not all(map(is_number, third)):
            if not table.holds_strings(first):
                return EdgeRoles(first, second, weight)
        elif _counts_rows(table.column(first)):
            likely = [second, rest[0]]
        elif table.holds_strings(second) and not words and not table.holds_strings(first):
            likely = [first, rest[0]]
        elif not shape_advice and _cannot_be_ids(table, third, first, second):
            return EdgeRoles(first, second, weight)
    whole = [i for i, its in zip(others, fractions, strict=False) if not its]
    example = next(pair for pair in (likely, whole[:2], others[:2]) if len(pair) == 2)
    raise InvalidValueError(
        f"of its columns {titles}, any two may be the source and the target; choose with "
        f"columns=, such as {_as_option(table, *example)}{shape_advice}"
    )


def _other_layouts(table: TableHead) -> str:
    """Advice for a table that may be no list of edges. One that surely is none is refused."""
    rows, width = len(table.sample), table.width
    if table.names is not None or not all(
        map(is_number, (f for r in table.sample for f in r if f))
    ):
        return ""
    if rows == 2 and table.complete:
        advice, sure = _AS_COLUMNS, width > _WIDEST_LIST
    elif rows == width if table.complete else width >= min(rows, SAMPLE_ROWS) > _WIDEST_LIST:
        bits = all(float(f.replace(",", ".")) in (0, 1) for r in table.sample for f in r if f)
        advice, sure = _AS_MATRIX, bits or width > _WIDEST_LIST
        if not sure and any(
            float(row[i].replace(",", ".") or 0) for i, row in enumerate(table.sample)
        ):
            return ""  # few nodes have an edge to themselves
    else:
        return ""
    if sure:
        raise InvalidValueError(
            f"its rows have {width} values, and do not look like edges; {advice}, and otherwise "
            "columns=(0, 1)"
        )
    return f"; {advice}"


def _is_triple(table: TableHead, head: int, relation: int, tail: int) -> bool:
    """Words in the middle, between two columns that share values."""
    heads, relations, tails = (set(table.column(index)) for index in (head, relation, tail))
    in_words = table.holds_strings(relation) and not relations & (heads | tails)
    return in_words and bool(heads & tails)


def _counts_rows(column: list[str]) -> bool:
    counts = ([str(start + i) for i in range(len(column))] for start in (0, 1))
    return len(column) > 2 and column in counts


def _cannot_be_ids(table: TableHead, column: list[str], *ends: int) -> bool:
    """As numbers beside words, one value in every row, times beside small ids, or ratings."""
    if any(map(table.holds_strings, ends)) or (len(column) > 2 and len(set(column)) == 1):
        return True
    targets = [abs(float(f)) for f in table.column(ends[1]) if f.lstrip("-").isdecimal()]
    if 2 * max(abs(float(f.replace(",", "."))) for f in column) < max(targets, default=0):
        return True
    return min(map(len, column)) > 3 + max(len(f) for end in ends for f in table.column(end))


def _as_option(table: TableHead, source: int, target: int) -> str:
    return f"columns={(table.title(source), table.title(target))}"
