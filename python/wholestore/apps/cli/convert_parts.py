"""The options of `convert` for WholeGraph's part files."""

import argparse
import os
from collections.abc import Iterable
from typing import Any

import torch

import wholestore as ws
from wholestore.apps.cli.ranks import at_least, run_on_ranks
from wholestore.apps.conversion.folder import refuse_other_checkpoint
from wholestore.apps.conversion.from_parts import PartFiles, read_parts
from wholestore.apps.conversion.to_parts import write_parts

_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64")
_READING_OPTIONS = ("dtype", "dim", "part_count", "num_rows", "betas")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("WholeGraph's part files")
    direction, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    direction("--from-parts", action="store_true", help="the input is the files' prefix")
    direction("--to-parts", type=at_least(1), metavar="COUNT", help="the output is their prefix")
    add("--dtype", choices=_DTYPES, help="of the rows to read")
    add("--dim", type=at_least(0), help="their columns, or 0 for a 1-D table")
    add("--part-count", type=at_least(1), help="where the prefix has files of several counts")
    add("--num-rows", type=at_least(0), help="drop the rows with which a cache has padded these")
    add("--betas", nargs=2, type=_beta, metavar="BETA", help="Adam's (default: 0.9 0.999)")
    add("--name", help="the table in the checkpoint")
    add("--optimizer", metavar="NAME", help="its optimizer there, or none to leave the state out")


def is_wanted(given: dict[str, Any], graph_options: Iterable[str]) -> bool:
    """Whether part files are read or written. It refuses the options that would have no effect."""
    if given["from_parts"]:
        subject, unused = "--from-parts", [*graph_options]
    elif given["to_parts"]:
        subject, unused = "--to-parts", [*graph_options, *_READING_OPTIONS]
    else:
        subject, unused = "without --from-parts, convert", [*_READING_OPTIONS, "name", "optimizer"]
    for name in unused:
        if given[name] is not None and given[name] is not False:
            raise ws.InvalidValueError(f"{subject} takes no --{name.replace('_', '-')}")
    return bool(given["from_parts"] or given["to_parts"])


def run(given: dict[str, Any]) -> None:
    if given["to_parts"]:
        return _write(given)
    if None in (given["dtype"], given["dim"]):
        raise ws.InvalidValueError("part files have no header, so pass --dtype and --dim")
    try:
        summary = run_on_ranks(_read, given["ranks"], given, device="cpu")
    except ws.WholeStoreError as error:
        message = str(error).replace("file_dtype or row_shape", "--dtype or --dim")
        raise type(error)(message) from error
    if summary is not None:
        print(summary)


def _read(comm: ws.Communicator, given: dict[str, Any]) -> str:
    dtype, betas = getattr(torch, given["dtype"]), given["betas"] or (0.9, 0.999)
    files = PartFiles(
        given["input"], dtype, given["dim"], given["part_count"], given["num_rows"], betas
    )
    objects = read_parts(comm, files, given["name"], _optimizer(given, "opt"))
    refuse_other_checkpoint(given["output"], objects)
    ws.save(given["output"], objects)
    (name, table), *others = objects.items()
    shape = list(getattr(table, "weight", table).shape)
    states = [f"{other} with {', '.join(saved.state)}" for other, saved in others]
    return "; ".join([f"Wrote {given['output']}: {name} {shape} of {given['dtype']}", *states])


def _write(given: dict[str, Any]) -> None:
    if os.environ.get("RANK", "0") == "0":  # the rows are streamed, so one process does it all
        count, optimizer = given["to_parts"], _optimizer(given, "")
        written = write_parts(given["input"], given["output"], count, given["name"], optimizer)
        print("Wrote", ", ".join(f"{prefix}_part_*_of_{count}" for prefix in written))


def _optimizer(given: dict[str, Any], default: str) -> str | None:
    return None if given["optimizer"] == "none" else given["optimizer"] or default


def _beta(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return float(text)
