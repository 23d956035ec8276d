"""The options of `wholestore convert` that make a typed graph."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.apps.cli.convert_options import (
    OF_EDGE_LISTS,
    OF_TEXT,
    OF_TYPED_LISTS,
    refuse,
    text_options,
)
from wholestore.apps.conversion.folder import Conversion
from wholestore.apps.conversion.report import ConversionReport, with_flags, with_settings
from wholestore.apps.conversion.splits import DEFAULT_SHARES
from wholestore.comm.communicator import job_of

_TAKEN_BY_LISTS = (*OF_TYPED_LISTS, *OF_TEXT, "columns", "relabel")
_TAKEN_BY_TOML = ("split", "no_label", "relabel")
_PARTS = {"train": None, "val": "val_edges", "valid": "val_edges", "test": "test_edges"}


def is_wanted(given: dict[str, Any]) -> bool:
    asked = given["typed"] or given["relation"] is not None or given["time"] is not None
    if given["time"] is None:
        refuse(given, ("time_format", "time_unit", "time_zone"), "without --time, it")
    return bool(asked or _is_toml(given["input"]) or _split_files(given["input"]))


def read(
    comm: ws.Communicator,
    given: dict[str, Any],
    report: ConversionReport,
    like: Conversion | None = None,
) -> dict[str, Any]:
    """Collective."""
    # These import pyarrow.
    from wholestore.apps.conversion.typed.convert import TypedConversion
    from wholestore.apps.conversion.typed.lists import tables_of_list
    from wholestore.apps.conversion.typed.schema import Schema, TableSpec, read_schema
    from wholestore.formats.tables.times import TimeOptions

    path, shares = given["input"], given["split"] or DEFAULT_SHARES
    with with_settings() if _is_toml(path) else with_flags():
        with job_of(comm, "convert").vote("convert"):
            if _is_toml(path):
                refuse(given, (n for n in OF_EDGE_LISTS if n not in _TAKEN_BY_TOML), "a TOML file")
                if not isinstance(shares[0], float):
                    raise ws.InvalidValueError("with a TOML file, --split takes only shares")
                tables, target = read_schema(path)
            else:
                others = (name for name in OF_EDGE_LISTS if name not in _TAKEN_BY_LISTS)
                refuse(given, others, "a typed or timed list, unlike a TOML file of tables,")
                times = TimeOptions(given["time_format"], given["time_unit"], given["time_zone"])
                spec = TableSpec("to", path, edges=True, is_list=True, relation=given["relation"])
                spec = replace(spec, time=given["time"], time_options=times.checked())
                spec = replace(spec, text=text_options(given))
                files = _split_files(path) or {None: path}
                tables, target = tables_of_list(spec, files, given["columns"], given["typed"]), None
        schema = Schema(tables, target, given["relabel"] == "text", given["no_label"])
        return TypedConversion(comm, schema, like, shares, given["seed"], report).run()


def _is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _split_files(folder: Path) -> dict[str | None, Path] | None:
    """Those of a folder such as train.txt, valid.txt and test.txt."""
    files = [p for p in sorted(folder.iterdir()) if p.is_file()] if folder.is_dir() else []
    parts = [(_PARTS[stem], p) for p in files if (stem := p.name.partition(".")[0]) in _PARTS]
    return dict(parts) if len(parts) == len(dict(parts)) == 3 else None
