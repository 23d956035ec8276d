"""Moving the embeddings of a model that exists into tables."""

import logging
from typing import Any, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from wholestore import _torch
from wholestore.checks import whole_number
from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.embedding import Embedding, TableModule, guard_padding
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.initial_rows import reset_rows
from wholestore.nn.table_wise import TableSize, partitions_for
from wholestore.nn.torch_hooks import add_state_hooks, watch_torch
from wholestore.nn.weights.weight import Weight, weights_in
from wholestore.table.front.create import create_tensor, digest_of, from_tensor, rows_per_chunk
from wholestore.table.front.whole_tensor import WholeTensor

_OPERATION = "shard_embeddings"
_OPTIONS = ("memory_type", "memory_location", "dtype", "cache_policy")
_LIMITS = ("read_limit", "update_limit")
_OURS = {torch.nn.Embedding: Embedding, torch.nn.EmbeddingBag: EmbeddingBag}

_log = logging.getLogger("wholestore")

TorchModule = torch.nn.Embedding | torch.nn.EmbeddingBag


@collective(_OPERATION)
def shard_embeddings(
    comm: Communicator, model: torch.nn.Module, *, min_rows: int = 0, **table_options: Any
) -> torch.nn.Module:
    """Collective. Makes a table of each `nn.Embedding`'s and `nn.EmbeddingBag`'s weight.

    The Parameters change in place, so ties, kept references and modules with their own `forward`
    go on working. They keep rank 0's rows, as under DDP, and one on the meta device gets new rows.
    Call it before wrapping the model. It returns the model.

    Args:
        comm: The ranks that hold the tables.
        model: It is changed in place.
        min_rows: Leaves the modules that have fewer rows.
        **table_options: `memory_type`, `memory_location`, `dtype` and `cache_policy`, as for
            `from_tensor`, and the weights' `read_limit` and `update_limit`.

    Raises:
        InvalidValueError: A weight has a hook or a gradient, or a tensor shares its memory, which
            the table could not take over. Nothing has changed then.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 1))
        >>> isinstance(ws.shard_embeddings(comm, model)[0], ws.Embedding)
        True
    """
    job = job_of(comm, _OPERATION)
    with job.vote(_OPERATION) as vote:
        if unknown := sorted(table_options.keys() - {*_OPTIONS, *_LIMITS}):
            raise InvalidTypeError(f"it has no option {unknown[0]!r}; tables take {_OPTIONS}")
        limits = {n: whole_number(n, table_options.pop(n)) for n in _LIMITS if n in table_options}
        found = _find(model, whole_number("min_rows", min_rows))
        vote.signature = str([(name, *plain.weight.shape) for name, plain in found.items()])
        weights = [plain.weight for plain in found.values()]
        digests = vote.share([0 if weight.is_meta else digest_of(weight) for weight in weights])
    sizes = [_size_of(plain, table_options.get("dtype")) for plain in found.values()]
    made, partitions = [], partitions_for(job, _OPERATION, sizes, table_options)
    for index, plain in enumerate(found.values()):
        alike = len({of_rank[index] for of_rank in digests.value}) == 1
        options = {**table_options, "partition": partitions[index]}
        table = _table_for(comm, plain.weight.detach(), alike, options)
        if plain.weight.is_meta:
            reset_rows(table, None, plain.padding_idx)
        made.append(table)
    for weight, table in zip(weights, made, strict=True):
        put_table(weight, table)
        for name, size in limits.items():
            setattr(weight, name, size)
    adopt_modules(model)
    return model


def put_table(parameter: torch.Tensor, table: WholeTensor) -> None:
    """The Parameter becomes the table's, with its dtype, its attributes and its identity."""
    trains = parameter.requires_grad
    weight = Weight.over(table, trains, parameter.dtype)
    weight.trained.was_torchs = True
    vars(weight).update({**vars(parameter), **vars(weight)})
    _torch.swap(parameter, weight)
    if trains:  # `weight` is now the old tensor, to which earlier results and views still lead
        weight.register_hook(_refuse_old_gradient)  # type: ignore[no-untyped-call]
    parameter.requires_grad_(trains)  # whose hook the swap has left with the other object


def _refuse_old_gradient(gradient: torch.Tensor) -> None:
    raise InvalidValueError(
        "a result or a view from before shard_embeddings leads to a weight's old rows, which no "
        "longer train; compute it again from the weight"
    )


def adopt_modules(model: torch.nn.Module) -> None:
    """After `put_table`. torch's own two classes become ours, and others stay as they are."""
    watch_torch()
    for module in model.modules():
        if weights_in(module.parameters(recurse=False)):
            add_state_hooks(module)
            if type(module) in _OURS and isinstance(module.weight, Weight):
                module.__class__ = _OURS[type(module)]
                vars(module)["_was_torchs"] = True
                guard_padding(cast(TableModule, module))


def _find(model: torch.nn.Module, min_rows: int) -> dict[str, TorchModule]:
    """One module for each weight to move, by its name."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"it takes a model, not a {type(model).__name__}")
    found: dict[torch.Tensor, tuple[str, TorchModule]] = {}
    left: set[torch.Tensor] = set()
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            raise InvalidValueError("call it before wrapping the model in DistributedDataParallel")
        if not isinstance(module, TorchModule):
            continue
        weight = _torch.own_parameter(module, "weight")
        if isinstance(weight, Weight):
            continue
        if weight is None or type(weight) is not torch.nn.Parameter:
            _log.info("%s stays as it is, since its weight is no plain Parameter", name)
        elif isinstance(module, torch.nn.EmbeddingBag) and module.scale_grad_by_freq:
            _log.info("%s stays as it is, since a table's bags have no scale_grad_by_freq", name)
            left.add(weight)
        elif weight.dim() and len(weight) >= min_rows:
            found.setdefault(weight, (name, module))
    chosen = dict(pair for weight, pair in found.items() if weight not in left)
    tensors = _tensors_of(model)
    for name, module in chosen.items():
        _check_movable(name, module.weight, tensors)
    return chosen


def _check_movable(name: str, weight: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    """What holds the old memory, or hangs on the old tensor, would silently go dead."""
    if _torch.has_gradient_hooks(weight):
        cause = "has a hook; register that on the lookup's result, or step its optimizer yourself"
    elif weight.grad is not None:
        cause = "has a gradient; call zero_grad() first"
    elif weight.requires_grad and any(_overlap(weight, t) for t in tensors if t is not weight):
        cause = "shares its memory with another tensor of the model; keep the Parameter itself"
    else:
        return
    raise InvalidValueError(f"the weight of {name or 'the model'} {cause}")


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The tensors of one file may lie side by side in one storage."""
    if not _torch.shares_storage(first, second):
        return False
    return -second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes


def _tensors_of(model: torch.nn.Module) -> list[torch.Tensor]:
    kept = [
        value
        for module in model.modules()
        for value in _torch.tree_leaves(list(vars(module).values()))
    ]
    return [value for value in kept if type(value) in (torch.Tensor, torch.nn.Parameter)]


def _size_of(plain: TorchModule, dtype: object) -> TableSize:
    weight = plain.weight
    number = dtype.itemsize if isinstance(dtype, torch.dtype) else weight.element_size()
    summed = isinstance(plain, torch.nn.EmbeddingBag) and plain.mode != "max"
    return TableSize(len(weight), weight.shape[1:].numel() * number, summed)


def _table_for(
    comm: Communicator, rows: torch.Tensor, alike: bool, options: dict[str, Any]
) -> WholeTensor:
    if alike and not rows.is_meta:
        return from_tensor(comm, rows, **options)
    place = options.get("memory_type", "auto"), options.get("memory_location", "cpu")
    dtype, policy = options.get("dtype") or rows.dtype, options.get("cache_policy")
    table = create_tensor(
        comm, *place, dtype, rows.shape, partition=options["partition"], cache_policy=policy
    )
    step = rows_per_chunk(rows[:1].nbytes)
    for first in range(0, 0 if rows.is_meta else len(rows), step):
        part = rows[first : first + step * (comm.rank == 0)]
        table.scatter(
            part, torch.arange(first, first + len(part), device="cpu"), assume_unique=True
        )
    comm.barrier()
    return table
