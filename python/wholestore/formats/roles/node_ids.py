"""Which column, if any, says which node a row is of."""

from wholestore.errors import InvalidValueError
from wholestore.formats.roles import column_names
from wholestore.formats.tables.table import FileTable


def find_id(table: FileTable, relabel: bool, only_labels: bool, label: int | None) -> int | None:
    """None where the rows are in the nodes' order."""
    if table.width == 0 or len(table.names or range(table.width)) < 2:
        return None
    if (named := _by_name(table, relabel)) is not None:
        return named
    first = int(label == 0)
    if first >= table.width or table.holds_lists(first):
        return None
    if table.format == "Parquet" and not table.holds_strings(first):
        # Its columns may all be features or labels, unless the first is of another kind.
        others = [i for i in range(table.width) if i != first]
        unlike = others and all(
            i == label or table.holds_fractions(i) or table.holds_lists(i) or table.holds_strings(i)
            for i in others
        )
        if not (unlike and _is_unique(table, first)):
            return None
    if relabel:
        return None if table.holds_fractions(first) else first
    # A label that follows several other columns, none named as an id, is in the nodes' order.
    return first if only_labels and (label is None or table.width == 2) else None


def looks_like_ids(table: FileTable, index: int) -> bool:
    """Whether its values might be the numbers from 0 or 1 on, in any order."""
    column = table.column(index)
    if len(column) < 3 or not _is_unique(table, index) or not all(map(str.isdecimal, column)):
        return False
    return not table.complete or max(map(int, column)) <= len(column)


def _by_name(table: FileTable, relabel: bool) -> int | None:
    names = table.names or []
    own_index = [i for i, name in enumerate(names) if name in table.index]
    own_index = [i for i in own_index if not column_names.numbers_rows(names[i])]
    if len(own_index) == 1 and _is_unique(table, own_index[0]):
        return own_index[0]
    names = names[: table.width]
    sure = [i for i, name in enumerate(names) if column_names.is_node_id(name)]
    # A feature may be called paper or user too.
    sure = [i for i in sure if i == 0 or column_names.may_be_id(names[i]) or _is_unique(table, i)]
    likely = [
        index
        for index, name in enumerate(names)
        if column_names.may_be_id(name)
        and (
            _is_unique(table, index)
            if column_names.ends_in_id(name)
            else looks_like_ids(table, index)
        )
    ]
    if names and column_names.numbers_rows(names[0]):
        return next((i for i in (*sure, *{1} & {*likely}) if i > 0 and _is_unique(table, i)), 0)
    if 0 in sure or (0 in likely and not sure):
        return 0
    first_fits = table.format == "text" and _is_unique(table, 0)
    first_fits = first_fits and (relabel or looks_like_ids(table, 0))
    if sure and first_fits:
        raise InvalidValueError(
            f"{names[0]!r} and {names[sure[0]]!r} may both hold the ids, so the ids must be the "
            f"first column or be chosen, as with id={names[sure[0]]!r}"
        )
    return next(iter(sure or ([] if first_fits else likely)), None)


def _is_unique(table: FileTable, index: int) -> bool:
    column = table.column(index)
    fractions = table.holds_fractions(index) or table.holds_lists(index)
    return not fractions and len(set(column)) == len(column)
