"""The options of `wholestore convert` for a folder with a timed target from release 0.1."""

import argparse
from typing import Any

import wholestore as ws
from wholestore.apps.cli.convert_options import OF_EDGE_LISTS, refuse
from wholestore.apps.conversion.report import Report
from wholestore.persist.stored.manifest import NAME

OPTIONS = ("known", "delay")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a timed folder that release 0.1 converted").add_argument
    add("--known", nargs="*", metavar="LINK", help="the target's links that precede its outcome")
    add("--delay", type=_delay, help="until an outcome is known, such as '30 days'")


def is_wanted(given: dict[str, Any]) -> bool:
    if not (converted := (given["input"] / NAME).exists()):
        refuse(given, OPTIONS, "unless it migrates a converted folder, convert")
    return bool(converted)


def read(comm: ws.Communicator, given: dict[str, Any], report: Report) -> dict[str, Any]:
    """Collective."""
    from wholestore.apps.migration.timed_folder import migrate  # which imports pyarrow

    refuse(given, (*OF_EDGE_LISTS, "undirected", "like", "no_outcomes"), "a converted folder")
    if given["input"].resolve() == given["output"].resolve():
        raise ws.InvalidValueError("the old folder's runs need it as it is; choose another output")
    return migrate(comm, given["input"], given["known"], given["delay"], report)


def _delay(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
