"""The options of `wholestore convert` for an edge list, its features, labels and split."""

import argparse
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import wholestore as ws
from wholestore.apps.cli.ranks import at_least
from wholestore.apps.conversion.edge_list import EdgeListInputs
from wholestore.apps.conversion.folder import KINDS, Conversion
from wholestore.apps.conversion.node_files import NodeFile
from wholestore.apps.conversion.splits import SplitFile
from wholestore.formats.edges.options import LAYOUTS, EdgeOptions
from wholestore.formats.roles.nodes import NodeOptions
from wholestore.formats.tables.table import TextOptions

_Stated = TypeVar("_Stated", NodeOptions, TextOptions)

OF_TEXT = ("header", "separator", "encoding", "skip_rows")
_OF_EDGES = ("num_nodes", "weight", "relabel", "columns", "key", "layout", *OF_TEXT)
_OF_FILE = {
    option: tuple(f"{prefix}_{name}" for name in (*names, "id", *OF_TEXT))
    for option, prefix, names in (
        ("features", "x", ("key", "columns")),
        ("labels", "y", ("key", "column")),
        ("split", "split", ()),
    )
}
OF_TYPED_LISTS = ("typed", "relation", "time", "time_format", "time_unit", "time_zone")
OF_EDGE_LISTS = (
    *OF_TYPED_LISTS,
    *("fill", "no_label", "y_kind"),
    *_OF_EDGES,
    *(name for option, names in _OF_FILE.items() for name in (option, *names)),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    either = argparse.BooleanOptionalAction
    add = parser.add_argument_group("edges", "A column is a name, or a place from 0.").add_argument
    add("--undirected", action=either, help="add each edge's reverse")
    add("--relabel", action="store_true", help="number string or sparse ids densely")
    add("--text-ids", dest="relabel", action="store_const", const="text", help="and 07 is not 7")
    add("--num-nodes", type=at_least(0), help="default: the features' rows, or the largest id + 1")
    add("--columns", nargs=2, type=_column, metavar=("SRC", "DST"), help="the edges' ends")
    add("--weight", type=_column, metavar="COLUMN", help="the edges' weights")
    _add_text_arguments(add, "")
    add("--key", help="the array of edges, in a file of several")
    add("--layout", choices=LAYOUTS, help="an edge in each row or column, or an adjacency matrix")

    add = parser.add_argument_group("typed and timed lists").add_argument
    add("--typed", action="store_true", help="its ends are two kinds of node, or it holds triples")
    add("--relation", type=_column, metavar="COLUMN", help="names each edge's type")
    add("--time", type=_column, metavar="COLUMN", help="the edges' times: ISO 8601 or numbers")
    add("--time-format", metavar="FORM", help="of other dates, such as %%d/%%m/%%Y")
    add("--time-unit", metavar="UNIT", help="days, s, ms, us or ns since 1970, excel, or plain")
    add("--time-zone", metavar="ZONE", help="of dates that name none, such as Europe/Paris")

    for name, flag in (("features", "x"), ("labels", "y")):
        add = parser.add_argument_group(name).add_argument
        add(f"--{name}", type=Path, help="an array or a table, with a row for each node")
        _add_text_arguments(add, f"{flag}-")
        add(f"--{flag}-key", metavar="KEY", help="the array, in a file of several")
        add(f"--{flag}-id", type=_column, metavar="COLUMN", help="the nodes' ids, or none")
        if flag == "x":
            add("--x-columns", nargs="+", type=_column, metavar="COLUMN", help="default: the rest")
            add("--fill", type=float, metavar="VALUE", help="for missing values and rows")
    column: Any = {"type": _column, "metavar": "COLUMN", "dest": "y_column"}
    add("--y-column", nargs=1, help="default: label, class, y, or the only one", **column)
    add("--y-columns", nargs="+", help="several labels, each 0 or 1", **column)
    add("--y-kind", choices=KINDS, help="where it cannot be told; labels are several columns")
    add("--no-label", action="append", metavar="MARK", help="in place of -1, NA and their like")

    add = parser.add_argument_group("split").add_argument
    add(
        "--split",
        type=_split,
        metavar="TRAIN,VAL,TEST",
        help="shares (default: 0.8,0.1,0.1), three files of ids, or one file that tells all three",
    )
    add("--seed", type=at_least(0), default=0, help="of a random split (default: 0)")
    add("--split-id", type=_column, metavar="COLUMN", help="the nodes' ids in one table, or none")
    _add_text_arguments(add, "split-")


def _add_text_arguments(add: Callable[..., Any], prefix: str) -> None:
    told = "where it cannot be told"
    add(f"--{prefix}header", action=argparse.BooleanOptionalAction, help=told)
    add(f"--{prefix}separator", metavar="MARK", help=f"{told}: a character, tab, space or ::")
    add(f"--{prefix}encoding", metavar="NAME", help=f"{told}, such as windows-1252")
    add(f"--{prefix}skip-rows", type=at_least(0), metavar="N", help="the lines above the table")


def text_options(given: dict[str, Any], prefix: str = "") -> TextOptions:
    return TextOptions(*(given[prefix + name] for name in OF_TEXT))


def refuse(given: dict[str, Any], names: Iterable[str], what: str) -> None:
    for name in names:
        if given[name] is not None and (given[name] is not False or name.endswith("header")):
            raise ws.InvalidValueError(f"{what} takes no --{name.replace('_', '-')}")


def edge_list_inputs(given: dict[str, Any], like: Conversion | None = None) -> EdgeListInputs:
    files, trained = {}, like.recipe.get("columns", {}) if like and like.recipe else {}
    for option, name in (("features", "x"), ("labels", "y")):
        # A key alone picks an array in the file of the edges.
        if not (path := given[option] or (given[f"{name}_key"] and given["input"])):
            refuse(given, _OF_FILE[option], f"without --{option}, it")
            continue
        text, key, ids = text_options(given, f"{name}_"), given[f"{name}_key"], given[f"{name}_id"]
        options = NodeOptions(name == "x", name == "y", bool(given["relabel"]), text, key, ids)
        if name == "x":
            options = replace(options, columns=given["x_columns"] or trained.get(name))
        else:
            several = given["y_kind"] == "labels"
            labels = given["y_column"] or trained.get(name)
            options = replace(options, labels=labels, several_labels=several)
        files[name] = NodeFile(path, options)
    if len(files) == 2 and files["x"].path.resolve() == files["y"].path.resolve():
        files = _as_one_file(files["x"], files["y"])
    split = given["split"]
    if own_split := split is not None and isinstance(split[0], SplitFile):
        split = [_with_options(part, given, files.values()) for part in split]
    else:
        refuse(given, _OF_FILE["split"], "without files for --split, it")
    return EdgeListInputs(
        given["input"],
        EdgeOptions(**{name: given[name] for name in _OF_EDGES}),
        bool(given["undirected"]),
        files,
        given["fill"],
        given["no_label"],
        given["y_kind"],
        None if own_split else split,
        split if own_split else None,
        given["seed"],
    )


def _as_one_file(x: NodeFile, y: NodeFile) -> dict[str, NodeFile]:
    """What is said of it as the one holds for it as the other."""
    text = _said(x.options.text, y.options.text)
    both = replace(_said(x.options, y.options), text=text, gives_features=True, gives_labels=True)
    return {n: NodeFile(f.path, replace(both, key=f.options.key)) for n, f in (("x", x), ("y", y))}


def _with_options(part: SplitFile, given: dict[str, Any], files: Iterable[NodeFile]) -> SplitFile:
    """Those of the features or the labels hold too, if it is their file."""
    options = NodeOptions(text=text_options(given, "split_"), id=given["split_id"])
    for other in (file.options for file in files if file.path.resolve() == part.path.resolve()):
        options = replace(_said(other, options), text=_said(other.text, options.text))
    return part._replace(text=options.text, id=options.id)


def _said(first: _Stated, second: _Stated) -> _Stated:
    return replace(first, **{name: v for name, v in vars(second).items() if v is not None})


def _column(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _split(text: str) -> list[float] | list[SplitFile]:
    parts = [text] if Path(text).exists() else text.split(",")
    try:
        shares = [float(part) for part in parts]
    except ValueError:
        if len(parts) in (1, 3):
            return [SplitFile(Path(part)) for part in parts]
        shares = []
    if len(shares) != 3 or not (min(shares) >= 0 and sum(shares) <= 1 + 1e-9):
        raise argparse.ArgumentTypeError(
            f"must be three shares such as 0.8,0.1,0.1, three files, or one, not {text!r}"
        )
    return shares
