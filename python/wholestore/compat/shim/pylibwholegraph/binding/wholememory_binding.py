"""The two functions of the binding that GraphStorm and cugraph-pyg call."""

from typing import NoReturn

from wholestore.compat.wholegraph.initialize import start, stop


def init(flags: int, log_level: object = None) -> None:
    start()


def finalize() -> None:
    """Leaves the program's own process group alive."""
    stop()


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"wholestore leaves out WholeGraph's {name}; of the binding it has only init and finalize, "
        "so use pylibwholegraph.torch"
    )
