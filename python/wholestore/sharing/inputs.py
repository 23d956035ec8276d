"""Loading what `wholestore serve` was given."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wholestore.comm.communicator import Communicator
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.numpy_files import npz_keys
from wholestore.formats.open import ReadOptions, as_path, find_files, marked_format, open_source
from wholestore.formats.source import naming
from wholestore.formats.torch_files import pt_keys, safetensors_keys
from wholestore.graph.graph import Graph
from wholestore.persist import load as checkpoint
from wholestore.persist.from_files import from_files

_KEYS = {".npz": npz_keys, ".pt": pt_keys, "safetensors": safetensors_keys}

_log = logging.getLogger("wholestore")


def load_inputs(comm: Communicator, arguments: Iterable[str]) -> dict[str, Any]:
    """The objects by name, from arguments of the form PATH or KEY=PATH."""
    objects: dict[str, Any] = {}
    for argument in arguments:
        keyed = None if Path(argument).exists() else re.fullmatch(r"([\w.-]+)=(.+)", argument)
        key, path = (keyed[1], keyed[2]) if keyed else (None, argument)
        found = _load(comm, as_path(path))
        if key is not None:
            alone = len(found) == 1
            found = {key if alone else f"{key}.{name}": thing for name, thing in found.items()}
        if not found:
            raise InvalidValueError(f"{path} holds nothing to serve")
        if twice := sorted(found.keys() & objects.keys()):
            raise InvalidValueError(
                f"{path} and an earlier path both give {twice[0]!r}; rename with KEY={path}"
            )
        objects |= found
    return objects


def _load(comm: Communicator, path: Path) -> dict[str, Any]:
    if path.is_dir():
        return checkpoint.open(comm, path)
    files = find_files(path)
    with naming(files[0]):
        kind = marked_format(files[0])
        keys = _KEYS[kind](files[0]) if kind in _KEYS else None
    if kind is None:
        if len(files) > 1:
            raise InvalidValueError(f"{path} matches {len(files)} edge lists; join them first")
        try:
            return {"graph": Graph.from_file(comm, files[0])}
        except InvalidValueError as error:
            raise InvalidValueError(
                f"{error} (serve reads text as edges, and `wholestore convert` has the options)"
            ) from error
    if keys is None:
        return {files[0].stem: from_files(comm, files)}

    has_graph = kind == ".npz" and len(files) == 1 and "edge_index" in keys
    found: dict[str, Any] = {}
    for key in keys:
        if not (has_graph and key == "edge_index") and _has_rows(files[0], key):
            found[key] = from_files(comm, files, key=key)
    if has_graph:
        # The last nodes may have no edge, so the rows tell how many there are.
        nodes = next((len(found[name]) for name in ("x", "y") if name in found), None)
        found["graph"] = Graph.from_file(comm, files[0], key="edge_index", num_nodes=nodes)
    return found


def _has_rows(path: Path, key: str) -> bool:
    """Files of arrays often hold a count or some text too."""
    try:
        open_source(path, ReadOptions(key=key))
    except (InvalidTypeError, InvalidValueError) as error:
        if isinstance(error, InvalidValueError) and "has no rows" not in str(error):
            raise
        _log.warning("%s is not served: %s", key, error)
        return False
    return True
