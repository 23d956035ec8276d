"""Runs a WholeGraph program, unchanged, on wholestore."""

import argparse
import os
import runpy
import sys

from wholestore.compat import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m wholestore.compat",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description=__doc__,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name the program to run")
    sys.argv, program = options.command, options.command[0]
    if not options.is_module:
        if not os.path.exists(program):
            parser.error(f"{program} does not exist")
        if not sys.flags.safe_path:  # as under `python script.py`
            sys.path[0] = os.path.dirname(os.path.realpath(program))
    install()
    # For a program that starts another Python, such as torchrun.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.getenv("PYTHONPATH")]))
    if options.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(program), run_name="__main__")


if __name__ == "__main__":
    main()
