"""The options of `wholestore convert` for a folder with a timed target from release 0.1."""

import argparse
from contextlib import suppress
from typing import Any

import wholestore as ws
from wholestore.apps.cli.convert_options import OF_EDGE_LISTS, refuse
from wholestore.apps.conversion.folder import names_in
from wholestore.apps.conversion.report import ConversionReport

OPTIONS = ("known", "delay")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a timed folder that release 0.1 converted").add_argument
    add("--known", nargs="*", metavar="LINK", help="the target's links that precede its outcome")
    add("--delay", type=_delay, help="until an outcome is known, such as '30 days'")


def is_wanted(given: dict[str, Any]) -> bool:
    with suppress(ws.WholeStoreError):  # a folder of data may have a manifest.json of its own
        if names_in(given["input"]):
            return True
    refuse(given, OPTIONS, "unless it migrates a converted folder, convert")
    return False


def read(comm: ws.Communicator, given: dict[str, Any], report: ConversionReport) -> dict[str, Any]:
    """Collective."""
    from wholestore.apps.migration.timed_folder import migrate  # which imports pyarrow

    refuse(given, (*OF_EDGE_LISTS, "undirected", "like", "no_outcomes"), "a converted folder")
    if given["input"].resolve() == given["output"].resolve():
        raise ws.InvalidValueError("the old folder's runs need it as it is; choose another output")
    return migrate(comm, given["input"], given["known"], given["delay"], report)


def _delay(text: str) -> str | int:
    return int(text) if text.isdecimal() else text
