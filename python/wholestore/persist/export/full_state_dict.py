"""The way back from tables to plain tensors."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch

from wholestore._torch import tree_leaves
from wholestore.comm.communicator import Communicator, job_of, live_job
from wholestore.comm.job import Job
from wholestore.device.host import CPU, make_room
from wholestore.errors import InvalidTypeError
from wholestore.persist.objects.arguments import check_table, unwrapped
from wholestore.table.front.dtensors import whole
from wholestore.table.front.shard_tensor import ShardTensor, read_rows, refuse_keyed
from wholestore.table.front.whole_tensor import table_of
from wholestore.table.table import pausing_workers

_OPERATION = "full_state_dict"


def full_state_dict(model: Any, *, comm: Communicator | None = None) -> dict[str, Any]:
    """A `state_dict` in which tables and FSDP's parameters are whole, plain tensors.

    Collective. It loads into the same model with `nn.Embedding`.

    Args:
        model: A module or an optimizer.
        comm: The tables' communicator, if that is a split one.

    Returns:
        On rank 0 a copy in host memory, and elsewhere `{}`.

    Raises:
        OutOfMemoryError: Rank 0's host cannot hold the rows.

    Example:
        >>> state = ws.full_state_dict(model)
        >>> if comm.rank == 0:
        ...     torch.save(state, "model.pt")
    """
    job = live_job(_OPERATION) if comm is None else job_of(comm, _OPERATION)
    with job.section(_OPERATION):
        return _full_state_dict(job, model)


def _full_state_dict(job: Job, model: Any) -> dict[str, Any]:
    with job.publishing(_OPERATION) as vote:
        if not callable(getattr(model, "state_dict", None)):
            raise InvalidTypeError(f"it takes a model or an optimizer, not {type(model).__name__}")
        state = unwrapped(model).state_dict()
        tables = dict.fromkeys(t.table for t in tree_leaves(state) if isinstance(t, ShardTensor))
        for table in tables:
            check_table(job, "a table", table_of(table, "table"))
            refuse_keyed(table, repr(table))
        vote.signature = f"tables {[table_of(table, 'table').number for table in tables]}"
        if job.rank == 0:
            make_room(sum(table.numel() * table.dtype.itemsize for table in tables))
        rows = {
            table: torch.empty(
                len(table) * (job.rank == 0), *table.shape[1:], dtype=table.dtype, device=CPU
            )
            for table in tables
        }
    with pausing_workers(job, _OPERATION, [table_of(table, "table") for table in tables]):
        for table, target in rows.items():
            read_rows(table, 0, target, len(table))
        job.barrier(_OPERATION)  # so that nobody writes rows that rank 0 has yet to read

    def plain(tensor: Any) -> Any:
        if isinstance(tensor, ShardTensor):
            return rows[tensor.table]
        joined = whole(tensor)
        return joined.detach().to(CPU, copy=True) if job.rank == 0 else None

    full = _with_tensors(state, plain)
    return full if job.rank == 0 else {}


def _with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, dict):
        changed = copy(value)  # with the versions of a module's layers
        changed.update({key: _with_tensors(item, change) for key, item in value.items()})
        return changed
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value
