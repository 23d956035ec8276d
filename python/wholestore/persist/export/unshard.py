"""A model with tables, as one in plain torch."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import torch

from wholestore.checks import size_text
from wholestore.comm.communicator import Communicator, job_of, live_job
from wholestore.comm.job import Job
from wholestore.device.host import CPU, copy_into, make_room
from wholestore.errors import InvalidTypeError, OutOfMemoryError
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Placement
from wholestore.memory.row_format import RowFormat
from wholestore.nn.collection import EmbeddingCollection
from wholestore.nn.embedding import Embedding
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.torch_hooks import remove_state_hooks
from wholestore.nn.weights.weight import Weight
from wholestore.persist.export.plain_modules import (
    PlainCollection,
    PlainEmbedding,
    PlainEmbeddingBag,
    StoredRows,
)
from wholestore.persist.objects.arguments import check_table, unwrapped
from wholestore.table.codecs import Plain
from wholestore.table.front.create import build, rows_per_chunk
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.front.shard_tensor import read_rows
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import Table, pausing_workers

_OPERATION = "unshard"
_BLOCK_BYTES = 4 * 2**20
_KEY_BYTES = 32  # a key, and what sorting it takes

# By the id of what is in the model, what stands for it in the copy. It is `deepcopy`'s memo.
Replacements = dict[int, Any]


class PlainForm(NamedTuple):
    """What one of our modules becomes. It keeps its hooks, its settings and its submodules."""

    kind: type[torch.nn.Module]
    attributes: Callable[[Any, Replacements], dict[str, Any]]  # that it needs beyond those


def _sizes(module: Any, new: Replacements) -> dict[str, Any]:
    return {"num_embeddings": module.num_embeddings, "embedding_dim": module.embedding_dim}


def _features(module: Any, new: Replacements) -> dict[str, Any]:
    """An export reads submodules as attributes, so a feature such as "type" needs another name."""
    taken, children = {*dir(type(module)), *vars(module), "by_feature"}, {}
    for name, child in module.named_children():
        children[name + "_" * (name in taken)] = copy.deepcopy(child, new)
    by_feature = {name: new[id(module[name])] for name in module.keys()}  # noqa: SIM118
    return {"by_feature": by_feature, "_modules": children}


# Integrations add theirs.
PLAIN_FORMS: dict[type, PlainForm] = {
    Embedding: PlainForm(PlainEmbedding, _sizes),
    EmbeddingBag: PlainForm(PlainEmbeddingBag, _sizes),
    EmbeddingCollection: PlainForm(PlainCollection, _features),
}


def unshard(model: torch.nn.Module, *, comm: Communicator | None = None) -> Any:
    """Collective. A copy of the model in plain torch, for `torch.export` and for inference.

    A table becomes a Parameter. Keyed and quantized rows become buffers that torch's own operators
    look up, and stay as small as they are.

    Args:
        model: Any module that holds tables. DDP's and `torch.compile`'s wrappers are taken off.
        comm: The tables' communicator, if that is a split one.

    Returns:
        On rank 0 the copy, in host memory, frozen and in evaluation mode. Elsewhere None.

    Raises:
        OutOfMemoryError: Rank 0's host cannot hold it. No row has been read then.
        InvalidTypeError: The model is under FSDP, or cannot be copied.

    Example:
        >>> users = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, [4]))
        >>> plain = ws.unshard(torch.nn.Sequential(users, torch.nn.Linear(4, 1)))
        >>> if comm.rank == 0:
        ...     program = torch.export.export(plain, (torch.tensor([2**62, 7]),))
    """
    job = live_job(_OPERATION) if comm is None else job_of(comm, _OPERATION)
    with job.section(_OPERATION), torch.no_grad():
        with job.publishing(_OPERATION) as vote:
            if not isinstance(model, torch.nn.Module):
                raise InvalidTypeError(f"it takes a model, not a {type(model).__name__}")
            model = unwrapped(model)
            held = list(_contents(model))
            fronts = [thing for thing in held if isinstance(thing, WholeTensor)]
            dense = [t for t in held if torch.is_tensor(t) and not _is_ours(t)]
            tables = list(dict.fromkeys(table_of(front, "a table") for front in fronts))
            _check(job, tables, fronts, dense)
            vote.signature = f"tables {[table.number for table in tables]}"
        with pausing_workers(job, _OPERATION, tables):
            stored = {table: _read(table) for table in tables}
        # The vote also keeps the others from writing rows that rank 0 has yet to read.
        with job.publishing(_OPERATION):
            if job.rank > 0:
                return None
            made = functools.cache(lambda table, *form: _plain_rows(table, *stored[table], *form))
            modules = [thing for thing in held if isinstance(thing, torch.nn.Module)]
            # What else belongs to the job, such as a communicator, has no use in the copy.
            new: Replacements = {
                id(t): None for t in held if _is_ours(t) and not isinstance(t, torch.nn.Module)
            }
            new |= {id(front): made(*_form(front)) for front in fronts}
            new |= {id(tensor): _on_host(tensor) for tensor in dense}
            return _copy(modules, new).eval()


def _contents(model: torch.nn.Module) -> Iterator[Any]:
    """Its modules and what they hold, also inside lists and dicts, each once."""
    waiting: list[Any] = [model]
    seen = set()
    while waiting:
        if id(thing := waiting.pop()) in seen:
            continue
        seen.add(id(thing))
        yield thing
        if isinstance(thing, torch.nn.Module):
            waiting.append(vars(thing))
        elif isinstance(thing, dict | list | tuple) and not _is_ours(thing):
            waiting += reversed(list(thing.values() if isinstance(thing, dict) else thing))


def _is_ours(thing: object) -> bool:
    return type(thing).__module__.partition(".")[0] == "wholestore"


def _form(front: WholeTensor) -> tuple[Table, torch.dtype, bool]:
    """Its table, the dtype of its lookups, and whether it is a weight."""
    return table_of(front, "a table"), front.dtype, isinstance(front, Weight)


def _becomes_parameter(table: Table, is_weight: bool) -> bool:
    return is_weight and not table.keyed and table.codec.name is None


def _check(
    job: Job, tables: list[Table], fronts: list[WholeTensor], dense: list[torch.Tensor]
) -> None:
    for table in tables:
        check_table(job, "a table", table)
    if any(hasattr(tensor, "full_tensor") for tensor in dense):
        raise InvalidTypeError(
            "a model under FSDP cannot be copied; ws.save it, ws.load that into the same model "
            "without fully_shard, and pass that one"
        )
    size = sum(t.count * (t.codec.stored.size + _KEY_BYTES * t.keyed) for t in tables)
    size += sum(tensor.numel() * tensor.itemsize for tensor in dense)
    for table, dtype, is_weight in set(map(_form, fronts)):
        if _becomes_parameter(table, is_weight) and dtype != table.row.dtype:
            size += table.count * RowFormat(dtype, table.row.shape).size
    try:
        make_room(size * (job.rank == 0))
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"the model would take {size_text(size)} in one process, which does not fit: {error}. "
            "Quantize its tables, or serve it on wholestore, as the manual shows under exporting"
        ) from None


def _read(table: Table) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Collective. On rank 0 the stored rows, and their keys as `StoredRows` takes them."""
    job, row = table.job, table.codec.stored
    keys, count = _all_keys(table) if table.keyed else (None, table.count)
    with job.vote(_OPERATION):
        own = count * (job.rank == 0)
        rows = torch.zeros((own + table.keyed, *row.shape), dtype=row.dtype, device=CPU)
    step = rows_per_chunk(row.size, _BLOCK_BYTES)
    undecoded = Table(job, table.ids, table.shards, Plain(row)) if table.codec.name else table
    for first in range(0, count, step):
        with job.vote(_OPERATION):  # so that no rank waits long for rank 0
            part = rows[first : min(first + step, own)]
            ids = torch.arange(len(part), device=CPU) + first
            ids = ids if keys is None else keys[ids]
        copy_into(part, front_of(undecoded).gather(ids))
    return rows, keys


def _all_keys(table: Table) -> tuple[torch.Tensor, int]:
    job = table.job
    with job.vote(_OPERATION) as vote:
        own = table.ids.listing().keys
        assert own is not None
        counts = vote.share(len(own))

    def fill(keys: WholeTensor) -> None:
        keys.local().copy_(own)

    owners, row = Partition.from_counts(counts.value), RowFormat(torch.int64, ())
    placement = Placement("distributed", "cpu")
    with closing(build(job, _OPERATION, placement, owners, row, fill)) as shared:
        with job.vote(_OPERATION):
            keys = torch.full([owners.rows * (job.rank == 0) + 1], 2**63 - 1, device=CPU)
        read_rows(shared, 0, keys[:-1], owners.rows)
    with job.vote(_OPERATION):
        return keys.sort().values, owners.rows


def _plain_rows(
    table: Table,
    rows: torch.Tensor,
    keys: torch.Tensor | None,
    dtype: torch.dtype,
    is_weight: bool,
) -> torch.nn.Parameter | StoredRows:
    if _becomes_parameter(table, is_weight):
        return torch.nn.Parameter(rows.to(dtype), requires_grad=False)
    return StoredRows(rows, keys, table.codec.name, table.row.shape, dtype, is_weight)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().to(CPU, copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(values, requires_grad=False)
    return values


def _copy(modules: list[torch.nn.Module], new: Replacements) -> torch.nn.Module:
    """Of the first, which holds the others."""
    forms = {m: form for m in modules for ours, form in PLAIN_FORMS.items() if isinstance(m, ours)}
    for module, form in forms.items():
        kind = _plain_class(module, form.kind)
        new[id(module)] = kind.__new__(kind)
    try:
        for module, form in forms.items():
            attributes = copy.deepcopy(vars(module), new) | form.attributes(module, new)
            new[id(module)].__dict__.update(attributes)
        copied = copy.deepcopy(modules[0], new)
    except Exception as error:
        raise InvalidTypeError(f"copy.deepcopy fails on the model: {error}") from error
    for module in (new[id(module)] for module in modules if id(module) in new):
        remove_state_hooks(module)
        # As modules, so that their buffers move, and are saved and exported, with the model.
        for name, value in [*module.named_parameters("", False, False), *vars(module).items()]:
            if isinstance(value, StoredRows):
                delattr(module, name)
                module.add_module(name, value)
    return copied


def _plain_class(module: torch.nn.Module, plain: type[torch.nn.Module]) -> type[torch.nn.Module]:
    kind = type(module)
    if kind not in PLAIN_FORMS:  # a user's, in whose methods `super()` must lead to the plain one
        ours = next(base for base in kind.__mro__ if base in PLAIN_FORMS)
        return type(kind.__name__, (kind, type(plain.__name__, (plain, ours), {})), {})
    # One that torch made has its sizes as attributes. torch's own `max_norm` would write.
    if "num_embeddings" in vars(module) and module.max_norm is None:
        return plain.__bases__[0]
    return plain
