"""Moving the embeddings of a model that exists into tables."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from wholestore._torch import has_module_hooks
from wholestore.checks import whole_number
from wholestore.comm.collective import collective
from wholestore.comm.communicator import Communicator, job_of
from wholestore.embedding.bag import EmbeddingBag
from wholestore.embedding.module import Embedding
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.tensor.create import create_tensor, digest_of, from_tensor, rows_per_chunk
from wholestore.tensor.whole_tensor import WholeTensor

_OPERATION = "shard_embeddings"
_OPTIONS = ("memory_type", "memory_location", "dtype", "cache_policy")
_SETTINGS = ("padding_idx", "max_norm", "norm_type", "mode", "include_last_offset")

Plain = torch.nn.Embedding | torch.nn.EmbeddingBag


@collective(_OPERATION)
def shard_embeddings(
    comm: Communicator, model: torch.nn.Module, *, min_rows: int = 0, **table_options: Any
) -> torch.nn.Module:
    """Collective. Replaces each `nn.Embedding` and `nn.EmbeddingBag`, and returns the model.

    They keep rank 0's rows, as under DDP, and one on the meta device gets new rows. Call it before
    making optimizers and wrapping the model.

    Args:
        comm: The ranks that hold the tables.
        model: It is changed in place.
        min_rows: Leaves the modules that have fewer rows.
        **table_options: `memory_type`, `memory_location`, `dtype` and `cache_policy`, as for
            `from_tensor`.

    Raises:
        InvalidValueError: Another layer shares such a weight. Nothing has changed then.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 1))
        >>> isinstance(ws.shard_embeddings(comm, model)[0], ws.Embedding)
        True
    """
    job = job_of(comm, _OPERATION)
    with job.vote(_OPERATION) as vote:
        if unknown := sorted(table_options.keys() - {*_OPTIONS}):
            raise InvalidTypeError(f"it has no option {unknown[0]!r}; tables take {_OPTIONS}")
        found = _find(model, whole_number("min_rows", min_rows))
        vote.signature = str([(*names, *plain.weight.shape) for plain, names in found])
        digests = vote.share([digest_of(p.weight) if not p.weight.is_meta else 0 for p, _ in found])
    made = []
    for index, (plain, _) in enumerate(found):
        alike = len({of_rank[index] for of_rank in digests.value}) == 1
        table = _table_for(comm, plain.weight.detach(), alike, table_options)
        kind = EmbeddingBag if isinstance(plain, torch.nn.EmbeddingBag) else Embedding
        embedding = kind(table, **_settings(plain))
        if plain.weight.is_meta:
            embedding.reset_parameters()
        embedding.to(plain.weight.dtype).to(plain.weight.device).train(plain.training)
        made.append(embedding.requires_grad_(plain.weight.requires_grad))
    for embedding, (_, names) in zip(made, found, strict=True):
        for name in names:
            model.set_submodule(name, embedding)
    return model


def _find(model: torch.nn.Module, min_rows: int) -> list[tuple[Plain, list[str]]]:
    """One module for each weight to move, and the names of all that look it up."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, Plain):
        raise InvalidTypeError(
            f"it takes a model that holds embeddings, not a {type(model).__name__}; for a single "
            "one there is ws.Embedding.from_pretrained"
        )
    users: defaultdict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, DistributedDataParallel):
            raise InvalidValueError("call it before wrapping the model in DistributedDataParallel")
        for parameter in module.parameters(recurse=False):
            users[parameter][name] = module
    found = []
    for weight, modules in users.items():
        embeddings = {n: m for n, m in modules.items() if isinstance(m, Plain)}
        if not embeddings or weight.dim() == 0 or len(weight) < min_rows:
            continue
        name, first = next(iter(embeddings.items()))
        if reason := next(filter(None, map(_why_not_plain, embeddings.values())), None):
            warnings.warn(f"wholestore: {name} stays as it is, since {reason}", stacklevel=3)
            continue
        for other, module in modules.items():
            if other not in embeddings or _settings(module) != _settings(first):
                raise InvalidValueError(
                    f"the weight of {name} is tied to {other}, which cannot use a table; untie "
                    "them, as with tie_word_embeddings=False, or leave it out with min_rows"
                )
        found.append((first, list(embeddings)))
    return found


def _settings(module: torch.nn.Module) -> dict[str, Any]:
    return {name: getattr(module, name) for name in _SETTINGS if hasattr(module, name)}


def _why_not_plain(module: Plain) -> str | None:
    torchs = torch.nn.Embedding.forward, torch.nn.EmbeddingBag.forward
    if type(module).forward not in torchs or "forward" in vars(module):
        return f"this {type(module).__name__} has a forward of its own"
    if list(module.state_dict()) != ["weight"] or has_module_hooks(module):
        return "it has hooks, or more state than a weight"
    if type(module.weight) is not torch.nn.Parameter:
        return f"its weight is a {type(module.weight).__name__}"
    return "tables have no scale_grad_by_freq" if module.scale_grad_by_freq else None


def _table_for(
    comm: Communicator, rows: torch.Tensor, alike: bool, options: dict[str, Any]
) -> WholeTensor:
    if alike and not rows.is_meta:
        return from_tensor(comm, rows, **options)
    place = options.get("memory_type", "auto"), options.get("memory_location", "cpu")
    dtype, policy = options.get("dtype") or rows.dtype, options.get("cache_policy")
    table = create_tensor(comm, *place, dtype, rows.shape, cache_policy=policy)
    step = rows_per_chunk(rows[:1].nbytes)
    for first in range(0, 0 if rows.is_meta else len(rows), step):
        part = rows[first : first + step * (comm.rank == 0)]
        table.scatter(
            part, torch.arange(first, first + len(part), device="cpu"), assume_unique=True
        )
    comm.barrier()
    return table
