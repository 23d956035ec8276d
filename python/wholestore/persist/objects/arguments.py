"""The objects that a caller passes to `save` and `load`."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from wholestore._torch import compiled_module
from wholestore.comm.job import Job
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.persist.objects.kinds import kind_of
from wholestore.persist.stored.values import Array, Encoder
from wholestore.table.table import Table


def named_objects(objects: object) -> dict[str, Any]:
    """Checked, and `unwrapped`."""
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise InvalidTypeError("pass the objects in a dict, by name, such as {'model': model}")
    for name in objects:
        if json.loads(json.dumps(name)) != name:
            raise InvalidValueError(f"the name {name!r} has a pair of surrogates; choose another")
    return {name: unwrapped(thing) for name, thing in objects.items()}


def entry_for(
    name: str, thing: Any, arrays: dict[str, Array], exact: bool = True, state: Any = None
) -> dict[str, Any]:
    """As a manifest lists the object. Adds its arrays to `arrays`."""
    kind = kind_of(thing)
    encoder = Encoder(arrays, exact and kind.exact, shared=not kind.by_rank(thing))
    state = kind.state(thing) if state is None else state
    return {"kind": kind.name, "value": encoder.encode(state, name)}


def unwrapped(thing: Any) -> Any:
    """Without DDP and torch.compile, whose prefixes would tie the keys to them."""
    while isinstance(thing, torch.nn.Module):
        ddp = isinstance(thing, DistributedDataParallel)
        if (inner := thing.module if ddp else compiled_module(thing)) is None:
            break
        thing = inner
    return thing


def check_table(job: Job, name: str, table: Table, to_load: bool = False) -> None:
    (table.check_loadable if to_load else table.check_usable)()
    if table.job is not job:
        raise InvalidValueError(
            f"{name} belongs to another communicator; pass that as comm=, in a call of its own"
        )
