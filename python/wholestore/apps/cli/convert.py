"""Turn edge lists, tables, OGB folders or WholeGraph's parts into a checkpoint, or write parts."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.apps.cli import (
    convert_like,
    convert_old,
    convert_options,
    convert_parts,
    convert_typed,
)
from wholestore.apps.cli.ranks import add_ranks_argument, run_on_ranks
from wholestore.apps.conversion.edge_list import read_edge_list
from wholestore.apps.conversion.folder import SPLITS, refuse_other_checkpoint
from wholestore.apps.conversion.ogb import is_ogb, read_ogb
from wholestore.apps.conversion.report import ConversionReport, with_flags
from wholestore.table.codecs import FORMATS

_CONVERTED = {"graph", "x", "y", "edge_attr", "classes", *SPLITS}
_CONVERTED |= {"ids", "target", "recipe", "val_edges", "test_edges"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="a file of edges, a glob or folder, or a TOML file of tables")
    add("output", type=Path, help="the folder to write")
    add_ranks_argument(parser, default="torchrun's, else 1")
    add("--like", type=Path, metavar="RUN", help="encode new data as this run's was, to predict it")
    add("--no-outcomes", action="store_true", help="with --like: no earlier row has a label")
    add("--quantize", choices=FORMATS, help="store x in fewer bytes")
    convert_options.add_arguments(parser)
    convert_old.add_arguments(parser)
    convert_parts.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(options).items() if name != "run"}
    others = (*convert_options.OF_EDGE_LISTS, "undirected", "quantize", "like", "no_outcomes")
    others += convert_old.OPTIONS
    if convert_parts.is_wanted(given, others):
        return convert_parts.run(given)
    refuse_other_checkpoint(given["output"], _CONVERTED)
    if report := run_on_ranks(_convert, options.ranks, given, device="cpu"):
        for warning in report.warnings:
            print(f"wholestore: warning: {warning}", file=sys.stderr)
        print(*report.lines, sep="\n")


def _convert(comm: ws.Communicator, given: dict[str, Any]) -> ConversionReport:
    report = ConversionReport()
    read = convert_old.read if convert_old.is_wanted(given) else _read
    objects = read(comm, given, report)
    if given["quantize"] is not None:
        objects["x"] = _quantized(objects.get("x"), given["quantize"])
        report.lines.append(f"x is quantized to {given['quantize']}.")
    ws.save(given["output"], objects)
    report.lines.append(f"Wrote {given['output']}: {', '.join(_sizes(objects))}")
    return report


def _read(comm: ws.Communicator, given: dict[str, Any], report: ConversionReport) -> dict[str, Any]:
    path = given["input"]
    like = given["like"] and convert_like.conversion_of(comm, given["like"])
    given = convert_like.with_options_of(like, given) if like else given
    if is_ogb(path):
        convert_options.refuse(given, convert_options.OF_EDGE_LISTS, "an OGB folder")
        with with_flags():
            objects = read_ogb(comm, path, given["undirected"])
    elif convert_typed.is_wanted(given):
        objects = convert_typed.read(comm, given, report, like)
    else:
        objects = read_edge_list(comm, convert_options.edge_list_inputs(given, like), report, like)
    convert_like.check_outcomes(objects, given, like)
    convert_like.complete(objects, given, like)
    return objects


def _quantized(x: Any, name: str) -> Any:
    """Collective. A typed graph has a table for each type with features."""
    if isinstance(x, ws.WholeTensor):
        try:
            return x.quantize(name)
        except ws.InvalidValueError as error:
            advice = "; for missing values, pass --fill 0" * ("NaN" in str(error))
            raise ws.InvalidValueError(f"x: {error}{advice}") from None
    if not x:
        raise ws.InvalidValueError("--quantize is for x, and there is none; pass --features")
    return {kind: _quantized(table, name) for kind, table in x.items()}


def _sizes(objects: dict[str, Any]) -> Iterator[str]:
    graph = objects["graph"]
    for noun, count in (("nodes", graph.num_nodes), ("edges", graph.num_edges)):
        if isinstance(count, dict):
            yield f"{sum(count.values()):,} {noun} of {len(count)} type{'s' * (len(count) > 1)}"
        else:
            yield f"{count:,} {noun}"
    for name, value in objects.items():
        if name != "graph" and not isinstance(value, dict):
            sizes = value.shape if isinstance(value, ws.WholeTensor) else [len(value)]
            yield f"{name} {list(sizes)}"
