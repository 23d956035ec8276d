"""Hold tables and graphs in host memory once, for every job of this user on this host."""

import argparse
import os

import wholestore as ws
from wholestore.checks import size_text
from wholestore.comm.rendezvous import find_launcher
from wholestore.sharing.address import taken_names
from wholestore.sharing.catalog import Catalog
from wholestore.sharing.client import connect
from wholestore.sharing.server import Server

_ANSWER_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="what jobs attach to")
    add(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a checkpoint or converted folder, an array file, or an edge list in text. KEY=PATH "
        "names it",
    )
    add("--list", action="store_true", help="show what is served")


def run(options: argparse.Namespace) -> None:
    if options.list:
        if options.name is not None:
            raise ws.InvalidValueError("serve --list takes no name and no path")
        print("\n".join(map(_status, taken_names())) or "Nothing is served.")
        return
    if not options.paths:
        raise ws.InvalidValueError("serve needs a NAME and at least one PATH, or --list")
    if (launcher := find_launcher()) is not None and launcher.size > 1:
        raise ws.InvalidValueError("serve is one process on each host; start it without a launcher")
    with Server(options.name) as server, ws.init(device="cpu") as comm:
        catalog = server.load(comm, options.paths)
        print(f"Serving {_describe(options.name, os.getpid(), catalog)}", flush=True)
        server.serve_forever()


def _status(name: str) -> str:
    try:
        with connect(name, _ANSWER_SECONDS, patient=False) as server:
            return _describe(name, server.process, server.catalog)
    except ws.WholeStoreError as error:
        return f"{name}: {error}"


def _describe(name: str, process: int, catalog: Catalog) -> str:
    size = size_text(sum(map(catalog.size, catalog.arrays)))
    return "\n  ".join([f"{name}: {size} in process {process}", *catalog.lines()])
