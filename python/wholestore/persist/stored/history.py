"""What each incremental save has changed in a table, by id or key, for those who follow it.

The parts and changes of an array go by position, which says nothing of a key. A step has three
lists of pieces: rows that were `written`, keys that were `removed`, and keys that were `used`.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

KINDS = ("written", "removed", "used")
MOST_STEPS = 64

Step = dict[str, Any]


def mark_of(arrays: Mapping[str, Any], array: str) -> str:
    """Names the contents of an array, since its files have random names and never change."""
    described = [{field: value for field, value in arrays[array].items() if field != "history"}]
    if keyed := arrays[array].get("keyed"):
        described.append(arrays[keyed["held"]["arrays"]["keys"]])
    text = json.dumps(described, separators=(",", ":"), sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def marks_of(arrays: Mapping[str, Any], array: str) -> list[str]:
    """That from before each step, and then the present one."""
    return [*(step["since"] for step in arrays[array].get("history", ())), mark_of(arrays, array)]


def tensors_in(entry: Mapping[str, Any]) -> Iterator[Any]:
    """Each has a `file` and a `key`."""
    for step in entry.get("history", ()):
        for piece in (piece for kind in KINDS for piece in step[kind]):
            yield piece["ids"]
            if "values" in piece:
                yield piece["values"]
