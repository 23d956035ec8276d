"""Which CUDA graphs use which tables. A graph holds bare addresses, and its replays tell nobody."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from wholestore.errors import InvalidValueError

_used_by: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, set[object]] = weakref.WeakKeyDictionary()
_captures: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()  # that are under way


@functools.cache
def follow_captures() -> None:
    """torch has no call that says which graph is being captured."""
    kind: Any = torch.cuda.CUDAGraph
    begin, end = kind.capture_begin, kind.capture_end

    @functools.wraps(begin)
    def capture_begin(graph: torch.cuda.CUDAGraph, *arguments: Any, **options: Any) -> None:
        begin(graph, *arguments, **options)
        if _used_by.pop(graph, None) == set():  # it was retired, and has been reset
            vars(graph).pop("replay", None)
        _captures.add(graph)

    @functools.wraps(end)
    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        _captures.discard(graph)
        end(graph)

    kind.capture_begin, kind.capture_end = capture_begin, capture_end


def keep_for_graph(tables: Sequence[object]) -> None:
    """During a capture. The graph keeps them alive."""
    for graph in list(_captures):
        _used_by.setdefault(graph, set()).update(tables)


def retire_graphs(table: object, cause: str) -> None:
    """The table's memory is about to go, so a replay that used it raises from now on."""
    for graph, tables in list(_used_by.items()):
        if table in tables:
            tables.clear()
            vars(graph)["replay"] = functools.partial(_refuse_replay, cause)


def _refuse_replay(cause: str) -> NoReturn:
    raise InvalidValueError(
        f"replay: this CUDA graph holds the addresses of a table that {cause}; capture a new one"
    )
