"""Saying what was read from a table."""

from collections.abc import Mapping, Sequence

from wholestore.formats.tables.fields import shown
from wholestore.formats.tables.table import Table

_MOST_LISTED = 6


def summarize(table: Table, roles: Mapping[str, Sequence[int]]) -> str:
    """Lines with its format, the columns of each role, and the first row."""
    used = {index for columns in roles.values() for index in columns}
    roles = {**roles, "unused": [index for index in range(table.width) if index not in used]}
    header = (
        "" if table.format != "text" else " with a header" if table.names else " with no header"
    )
    lines = [
        f"{table.format}{header}{table.remark}"
        + f", in {len(table.paths)} parts" * (len(table.paths) > 1)
    ]
    for role, columns in roles.items():
        titles = [table.title(index) for index in columns]
        if titles:
            listed = [f"column {t}" if isinstance(t, int) else shown(t) for t in titles]
            lines.append(f"{role}: {_listed(listed)}")
    if table.sample:
        lines.append(f"first row: {_listed([shown(field) for field in table.sample[0]])}")
    return "\n".join(lines)


def _listed(items: list[str]) -> str:
    if len(items) <= _MOST_LISTED:
        return ", ".join(items)
    return f"{', '.join(items[: _MOST_LISTED - 2])}, ..., {items[-1]} ({len(items):,} in all)"
