"""One rank's part of one table of a schema."""

import re
from dataclasses import dataclass, replace

import pyarrow as pa

import wholestore as ws
from wholestore.apps.conversion.typed.schema import TableSpec, TargetSpec
from wholestore.formats.open import find_files
from wholestore.formats.roles.column_names import find_column, has_column, numbers_rows
from wholestore.formats.roles.edges import is_header
from wholestore.formats.source import naming
from wholestore.formats.tables.cells import Cells
from wholestore.formats.tables.fields import is_missing, is_number
from wholestore.formats.tables.open import format_of_parts, open_table
from wholestore.formats.tables.table import ColumnRef, FileTable, summarize
from wholestore.formats.tables.times import ISO_DATE, Times, as_times

LIKE_A_NUMBER = re.compile(r"\W*\d[\d\W]*( \w{1,3})?")  # 1,400.5, $3, 2 kg, 1/2/2020


@dataclass
class TablePart:
    spec: TableSpec
    table: FileTable
    columns: dict[int, Cells]  # by position
    features: list[int]
    rows: int
    times: Times | None = None
    summary: str = ""
    warnings: tuple[str, ...] = ()
    labels: tuple[int, ...] = ()  # the target's columns, which data to predict may lack
    of_outcomes: tuple[int, ...] = ()  # the features that a timed row has only after its outcome
    later_links: tuple[ColumnRef, ...] = ()  # and its links

    def place(self, column: ColumnRef) -> int:
        return find_column(column, self.table)

    def __getitem__(self, column: ColumnRef) -> Cells:
        """Without rows, as the outcomes of data to predict are, it needs no such column."""
        if not self.rows and not (
            has_column(column, self.table) and self.place(column) in self.columns
        ):
            return Cells(pa.array([], pa.string()), str)
        return self.columns[self.place(column)]


def open_spec(spec: TableSpec) -> FileTable:
    paths = find_files(spec.file)
    with naming(spec.file):
        if (kind := format_of_parts(paths)) not in (None, "Parquet"):
            raise ws.InvalidValueError(f"a table is text or Parquet, and this is {kind}")
        if spec.is_list:
            named = any(isinstance(c, str) for c in (*spec.links, spec.relation, spec.time))
            table = open_table(paths, spec.text, lambda *rows: named or is_header(*rows), True)
        else:
            told = kind is not None or spec.text.header is not None
            table = open_table(paths, spec.text if told else replace(spec.text, header=True))
        if not table.width:
            raise ws.InvalidValueError("it holds no row")
    return table


def read_part(
    spec: TableSpec,
    target: TargetSpec | None,
    trained: list[ColumnRef] | None,
    part: int,
    parts: int,
) -> TablePart:
    """`target` is None unless it is in this table. `trained` are a run's columns of features."""
    table = open_spec(spec)
    with naming(spec.file):
        found = _choose_columns(spec, table, target, trained)
        given = {"key": spec.key, "time": spec.time, "relation": spec.relation}
        roles = {role: [find_column(c, table)] for role, c in given.items() if c is not None}
        roles["target"] = list(found.labels)
        for column, node_type in spec.links.items():
            if column in (*found.spec.links, *found.later_links):
                roles.setdefault(f"links to {node_type}", []).append(find_column(column, table))
        roles |= {"features": found.features, "features of outcomes": list(found.of_outcomes)}
        wanted = list(dict.fromkeys(i for columns in roles.values() for i in columns)) or [0]
        columns = dict(zip(wanted, table.read_whole(wanted, part, parts), strict=True))
        found.columns, found.rows = columns, len(columns[wanted[0]])
        found.summary = summarize(table, roles)
        if spec.time is not None:
            found.times = as_times(found[spec.time], spec.time_options)
    return found


def _choose_columns(
    spec: TableSpec, table: FileTable, target: TargetSpec | None, trained: list[ColumnRef] | None
) -> TablePart:
    """A part without rows. A timed target keeps only the features and links that are known."""
    part, target = TablePart(spec, table, {}, [], 0), None if spec.edges else target
    asked = target.columns if target else []
    if trained is not None and asked and not any(has_column(c, table) for c in asked):
        asked = []
    fixed = [spec.key, spec.time, spec.relation, *spec.links]
    taken = {find_column(c, table) for c in fixed if c is not None and has_column(c, table)}
    part.labels = tuple(find_column(column, table) for column in asked)
    if clash := taken & set(part.labels):
        raise ws.InvalidValueError(
            f"{table.title(min(clash))!r} is the target, so it can be no more"
        )
    timed = target is not None and spec.time is not None

    if trained is not None:
        wanted = [c for c in trained if asked or not timed or has_column(c, table)]
        part.features = [find_column(column, table) for column in wanted]
    elif spec.features is not None:
        part.features = [find_column(column, table) for column in spec.features]
    elif not spec.edges:
        rest = [index for index in range(table.width) if index not in (*taken, *part.labels)]
        part.features = [index for index in rest if _may_be_feature(part, index)]
    part.features = [index for index in part.features if index not in part.labels]
    if target and trained == []:  # the run reads no features, not even those that are known
        target = replace(target, known=[column for column in target.known if column in spec.links])
    return _with_only_known(part, target) if target and timed else part


def _with_only_known(part: TablePart, target: TargetSpec) -> TablePart:
    spec, table = part.spec, part.table
    links = {column: kind for column, kind in spec.links.items() if column in target.known}
    known = [find_column(column, table) for column in target.known if column not in links]
    for index in (index for index in known if index not in part.features):
        raise ws.InvalidValueError(f"known has {table.title(index)!r}, the target or no feature")
    later = [index for index in part.features if index not in known]
    later_links = tuple(column for column in spec.links if column not in links)
    found = replace(part, spec=replace(spec, links=links))
    found.features = [index for index in part.features if index in known]
    if target.delay is not None and part.labels:
        found.of_outcomes = (*part.features, *part.labels)
        found.later_links = later_links
    elif target.delay is None and (unused := [*map(table.title, later), *later_links]):
        found.warnings += (
            f"{', '.join(map(repr, unused))} are not in known, and were left out. For later rows "
            'to see them, say in [target] when they become known, as in delay = "30 days"',
        )
    return found


def _may_be_feature(part: TablePart, index: int) -> bool:
    """Not row numbers, lists, or words that hardly repeat, such as names."""
    table = part.table
    title, values = table.title(index), [f for f in table.column(index) if not is_missing(f)]
    if table.holds_lists(index) or (table.names and index == 0 and numbers_rows(str(title or ""))):
        return False
    words = [v for v in values if not (is_number(v) or re.fullmatch(ISO_DATE, v))]
    if len(words) < 20 or len(set(words)) < 0.8 * len(words) or 2 * len(words) < len(values):
        return True
    if 2 * sum(bool(LIKE_A_NUMBER.fullmatch(word)) for word in words) > len(words):
        part.warnings += (
            f"{title!r} has values such as {words[0]!r}, and was left out; to use it, write plain "
            "numbers or ISO 8601 dates",
        )
    return False
