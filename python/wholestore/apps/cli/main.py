"""Parses the command line, and turns errors into one line."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import wholestore as ws
from wholestore.apps.cli import convert, doctor, export, inspect, predict, serve, train
from wholestore.apps.training.settings import StoppedError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wholestore", description="Tables and graphs held across the ranks of a PyTorch job."
    )
    parser.add_argument("--version", action="version", version=f"wholestore {ws.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, predict, convert, serve, inspect, export, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except StoppedError as stop:
        print(f"wholestore: {stop}", file=sys.stderr)
        return 128 + signal.SIGTERM  # not 0, or a scheduler would take the run for finished
    except BrokenPipeError:  # the reader has left, as `head` does; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except ws.WholeStoreError as error:
        print(f"wholestore: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
