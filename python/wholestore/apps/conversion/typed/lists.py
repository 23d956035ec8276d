"""A list of two kinds of id, or triples, as a schema."""

import re
from dataclasses import replace
from pathlib import Path

from wholestore.apps.conversion.typed.reading import open_spec
from wholestore.apps.conversion.typed.schema import TableSpec
from wholestore.formats.roles import column_names
from wholestore.formats.roles.edges import edge_roles, refuse_header_like_ids
from wholestore.formats.source import naming
from wholestore.formats.tables.table import ColumnRef, FileTable


def tables_of_list(
    spec: TableSpec, files: dict[str | None, Path], columns: list[ColumnRef] | None, two_kinds: bool
) -> list[TableSpec]:
    """`spec` holds the user's options. `files` are by what they are held out for."""
    table = open_spec(replace(spec, file=files[None], links=dict.fromkeys(columns or (), "")))
    with naming(files[None]):
        if spec.text.header is None and table.format == "text":
            refuse_header_like_ids(table)
        source, target, *_ = edge_roles(table, columns, None, True, (spec.relation, spec.time))
        others = [
            column_names.find_column(c, table) for c in (spec.relation, spec.time) if c is not None
        ]
        relation, between = spec.relation, source + 1
        if relation is None and columns is None and target == source + 2 and between not in others:
            relation = between if table.holds_strings(between) else None
        of_entities = table.names is None or column_names.directed_ends(table.names)
        two_kinds = two_kinds and not (relation is not None and of_entities)
    kinds = _kinds(table, source, target) if two_kinds else ("node", "node")
    # Names find their columns in the other files too, whatever their order there.
    unique = table.names and len(set(table.names)) == len(table.names)
    ends = [table.title(end) if unique else end for end in (source, target)]
    spec = replace(spec, links=dict(zip(ends, kinds, strict=True)), relation=relation)
    if table.format == "text" and table.names is None:
        spec = replace(spec, text=replace(spec.text, header=False))
    return [replace(spec, file=files[p], held_out=p) for p in sorted(files, key=bool)]


def _kinds(table: FileTable, source: int, target: int) -> tuple[str, str]:
    """Their names are those of the columns, without a last word such as id."""
    first, second = (
        re.sub(r"(?<=.)([\W_]+id|Id|ID)?(:\w+)?$", "", str(table.title(index)), count=1)
        for index in (source, target)
    )
    return (first, second) if table.names and first != second else ("source", "target")
