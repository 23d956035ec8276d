"""Which tables make up a typed graph, and the TOML file that says so."""

import glob
import json
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.apps.conversion.folder import KINDS
from wholestore.formats.source import naming
from wholestore.formats.tables.table import ColumnRef, TextOptions
from wholestore.formats.tables.times import TimeOptions


@dataclass(frozen=True)
class TableSpec:
    """Each row is a node of the type `name`, or with `edges` an edge between its two links."""

    name: str
    file: Path
    key: ColumnRef | None = None
    links: dict[ColumnRef, str] = field(
        default_factory=dict
    )  # the node type that each column names
    time: ColumnRef | None = None
    time_options: TimeOptions = field(default_factory=TimeOptions)
    features: list[ColumnRef] | None = None  # by default the other columns
    edges: bool = False
    relation: ColumnRef | None = None  # names each edge's type
    text: TextOptions = field(default_factory=TextOptions)
    missing: list[str] | None = None  # the marks for no value, in place of the usual ones
    is_list: bool = False  # of edges, from the command line, and so perhaps without a header
    held_out: str | None = None  # "val_edges" or "test_edges", which stay out of the graph


@dataclass(frozen=True)
class TargetSpec:
    table: str
    columns: list[ColumnRef] = field(default_factory=list)  # none for a table of edges
    kind: str | None = None
    yes: list[str] | None = None  # the values that make one class, against all others
    known: list[ColumnRef] = field(default_factory=list)  # of a timed row, before its outcome
    known_tables: list[str] = field(default_factory=list)  # without times, that link to it
    delay: str | int | None = None  # from a row's time until its outcome is known
    validation_from: Any = None
    test_from: Any = None

    @property
    def outcomes(self) -> str:
        """The type of node that holds them."""
        return f"{self.table}_outcomes"


@dataclass(frozen=True)
class Schema:
    tables: list[TableSpec]
    target: TargetSpec | None = None
    text_ids: bool = False
    no_label: list[str] | None = None


_COLUMN = str | int
_OF_TABLES = {
    "file": str,
    "key": _COLUMN,
    "links": dict,
    "time": _COLUMN,
    "time_format": str,
    "time_unit": str,
    "time_zone": str,
    "features": list,
    "edges": bool,
    "relation": _COLUMN,
    "header": bool,
    "separator": str,
    "encoding": str,
    "skip_rows": int,
    "missing": list,
}
_OF_TARGET = {
    "table": str,
    "column": _COLUMN | list,
    "kind": str,
    "yes": list,
    "known": list,
    "delay": str | int,
    "validation_from": object,
    "test_from": object,
}
_OF_TIMED_TARGETS = ("known", "delay", "validation_from", "test_from")


def read_schema(path: Path) -> tuple[list[TableSpec], TargetSpec | None]:
    with naming(path):
        try:
            given = tomllib.loads(path.read_text("utf-8-sig"))
        except tomllib.TOMLDecodeError as error:
            raise ws.InvalidValueError(f"it is not TOML: {error}") from None
        _check("the file", given, {"folder": str, "tables": dict, "target": dict}, "tables")
        folder = path.parent / Path(given.get("folder", "")).expanduser()
        tables = {name: _table(name, its, folder) for name, its in given["tables"].items()}
        for table in tables.values():
            for other in (tables[kind] for kind in table.links.values() if kind in tables):
                if other.key is None:
                    raise ws.InvalidValueError(
                        f"{table.name} links to {other.name}, which has no key"
                    )
        if not any(table.links for table in tables.values()):
            raise ws.InvalidValueError('no table has links, such as links = { user_id = "users" }')
        if len({table.edges for table in tables.values() if table.time is not None}) > 1:
            raise ws.InvalidValueError("tables of nodes or of edges may have a time, but not both")
        target = _target(given["target"], tables) if "target" in given else None
    return list(tables.values()), target


def _table(name: str, given: Any, folder: Path) -> TableSpec:
    _check(f"[tables.{name}]", given, _OF_TABLES)
    if not all(isinstance(kind, str) for kind in given.get("links", {}).values()):
        raise ws.InvalidValueError(f"each of the links of {name} must name a table, in quotes")
    if "file" in given:
        file = folder / Path(given["file"]).expanduser()
    else:
        found = [*folder.glob(glob.escape(name)), *folder.glob(f"{glob.escape(name)}.*")]
        found = [path for path in found if path.suffix.lower() != ".toml"]
        if len(found) != 1:
            raise ws.InvalidValueError(
                f"{len(found)} files in {folder} are called {name}; give file"
            )
        (file,) = found
    rest = {**given, "file": file}
    text = TextOptions(**{its.name: rest.pop(its.name, None) for its in fields(TextOptions)})
    times = TimeOptions(*(rest.pop(f"time_{its.name}", None) for its in fields(TimeOptions)))
    rest |= {"missing": list(map(str, rest["missing"]))} if "missing" in rest else {}
    table = TableSpec(name, text=text, time_options=times.checked(), **rest)
    if table.edges and (len(table.links) != 2 or table.key is not None or table.features):
        raise ws.InvalidValueError(
            f"{name} holds edges, so it takes two links, and no key or features"
        )
    if table.relation is not None and not table.edges:
        raise ws.InvalidValueError(f"{name} has a relation, so it needs edges = true")
    return table


def _target(given: Any, tables: dict[str, TableSpec]) -> TargetSpec:
    _check("[target]", given, _OF_TARGET, "table")
    rest = dict(given)
    columns = rest.pop("column", [])
    if "yes" in rest:
        rest["yes"] = [str(v).lower() if isinstance(v, bool) else str(v) for v in rest["yes"]]
    target = TargetSpec(columns=columns if isinstance(columns, list) else [columns], **rest)
    if target.kind not in ((None, "classes") if target.yes is not None else (None, *KINDS)):
        raise ws.InvalidValueError(f"kind must be one of {KINDS}, and with yes the first")
    if (table := tables.get(target.table)) is None:
        raise ws.InvalidValueError(f"the target's table must be one of {list(tables)}")
    if table.edges and len(given) > 1:
        raise ws.InvalidValueError(f"{table.name} holds edges, so [target] takes only its name")
    if not table.edges and not target.columns:
        raise ws.InvalidValueError("[target] needs the column to predict")
    if table.time is None and given.keys() & set(_OF_TIMED_TARGETS):
        raise ws.InvalidValueError(f"{', '.join(_OF_TIMED_TARGETS)} need a time in {table.name}")
    if (target.validation_from is None) != (target.test_from is None):
        raise ws.InvalidValueError("give both validation_from and test_from, or neither")
    timed = [other.name for other in tables.values() if other.time is not None]
    if timed and table.time is None:
        raise ws.InvalidValueError(
            f"{timed[0]} has a time, so the target's table needs one too: the model may see only "
            "what came before each of its rows"
        )
    named = {*tables, *(kind for other in tables.values() for kind in other.links.values())}
    if target.delay is not None and target.outcomes in named:
        raise ws.InvalidValueError(
            f"{target.outcomes} names the target's outcomes; rename the other"
        )
    untimed = [name for name in _untimed_linking(target, tables.values()) if name in target.known]
    known = [name for name in target.known if name in table.links or name not in untimed]
    return replace(target, known=known, known_tables=untimed)


def check_known(target: TargetSpec, tables: list[TableSpec]) -> None:
    """A link that is filled in after the outcome gives that away, and so does a row that links."""
    table = next(table for table in tables if table.name == target.table)
    if table.time is None or table.edges:
        return

    def line(*more: ColumnRef) -> str:
        names = list(dict.fromkeys([*target.known, *target.known_tables, *more]))
        return f"write in [target]: known = {json.dumps(names, ensure_ascii=False)}"

    if table.links and not any(column in target.known for column in table.links):
        raise ws.InvalidValueError(
            "a prediction follows only those links of its own row that are known before the "
            f"outcome, and known names none; if all of them are, {line(*table.links)}"
        )
    for name in (n for n in _untimed_linking(target, tables) if n not in target.known_tables):
        raise ws.InvalidValueError(
            f"{name} links to {target.table} and has no time, so its rows may come after the "
            f"outcome; give it a time, or if they come before, {line(name)}"
        )


def _untimed_linking(target: TargetSpec, tables: Iterable[TableSpec]) -> list[str]:
    return [t.name for t in tables if target.table in t.links.values() and t.time is None]


def _check(what: str, given: Any, kinds: dict[str, Any], *needed: str) -> None:
    if not isinstance(given, dict):
        raise ws.InvalidValueError(f"{what} must be a table of settings")
    for name, value in given.items():
        if name not in kinds:
            raise ws.InvalidValueError(f"{what} takes no {name!r}, only {', '.join(kinds)}")
        if not isinstance(value, kinds[name]):
            wanted = getattr(kinds[name], "__name__", "string or an integer")
            raise ws.InvalidValueError(f"{name} of {what} must be a {wanted}, not {value!r}")
        items = value if isinstance(value, list) and name != "yes" else ()
        if not all(isinstance(item, _COLUMN) for item in items):
            raise ws.InvalidValueError(
                f"{name} of {what} must list strings or integers, not {value!r}"
            )
    for name in (name for name in needed if name not in given):
        raise ws.InvalidValueError(f"{what} needs {name}")
