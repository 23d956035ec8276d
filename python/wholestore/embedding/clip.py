"""Clipping dense and row gradients together."""

import numbers
from collections.abc import Iterable
from typing import Any

import torch

from wholestore._torch import without_grad
from wholestore.comm.job import Job
from wholestore.embedding.arguments import listed, vote_among
from wholestore.embedding.module import Embedding, embedding_of
from wholestore.embedding.reduction import Reduction
from wholestore.embedding.sparse_gradient import Lookup
from wholestore.embedding.step import for_reduction
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.store.table import Table
from wholestore.tensor.whole_tensor import table_of

_OPERATION = "clip_grad_norm_"


@without_grad
def clip_grad_norm_(
    parameters: torch.nn.Module | torch.Tensor | Iterable[torch.nn.Module | torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """As torch's function, with each embedding's rows as its optimizer will see them.

    Collective.

    Args:
        parameters: A model, or its `parameters()`.
        max_norm: The norm that all gradients together are scaled down to.
        norm_type: The p of that norm.
        error_if_nonfinite: Raises if the norm is NaN or infinite.

    Returns:
        The norm before clipping.

    Raises:
        InvalidValueError: A number is out of range, or the norm is not finite as above.
        MismatchError: The ranks passed different numbers.
    """
    items = listed(parameters)
    try:
        max_norm, norm_type = _check(max_norm, norm_type)
        dense, by_job = _split(items)
        dense_norm = _dense_norm(dense, norm_type)
    except Exception:
        with vote_among(_OPERATION, items):  # in place of the one that the other ranks are in
            raise
        raise
    settings = f"{max_norm=}, {norm_type=}, error_if_nonfinite={bool(error_if_nonfinite)}, "
    norms = [norm for job in by_job for norm in _row_norms(job, by_job[job], norm_type, settings)]
    all_norms = torch.tensor([float(dense_norm), *norms], dtype=torch.float64, device="cpu")
    total: torch.Tensor = torch.linalg.vector_norm(all_norms, norm_type).float()
    if error_if_nonfinite and not total.isfinite():
        raise InvalidValueError(f"{_OPERATION}: the gradients' norm is {float(total)}")
    factor = float((max_norm / (total + 1e-6)).clamp(max=1))
    for embedding in (embedding for embeddings in by_job.values() for embedding in embeddings):
        embedding.gradients.current().scale(factor)
    total = total.to(dense_norm.device)
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, total)
    return total


def _check(max_norm: Any, norm_type: Any) -> tuple[float, float]:
    if not isinstance(max_norm, numbers.Real | torch.Tensor) or not float(max_norm) >= 0:
        raise InvalidValueError(f"max_norm must be a number of at least 0, not {max_norm!r}")
    if not float(norm_type) > 0:
        raise InvalidValueError(f"norm_type must be positive, not {norm_type}")
    return float(max_norm), float(norm_type)


def _split(items: list[Any]) -> tuple[list[torch.Tensor], dict[Job, list[Embedding]]]:
    """The dense parameters, and the embeddings that an optimizer trains."""
    found: dict[torch.Tensor, None] = {}
    for item in items:
        if not isinstance(item, torch.nn.Module | torch.Tensor):
            raise InvalidTypeError(f"it takes modules and parameters, not {type(item).__name__}")
        found |= dict.fromkeys(item.parameters() if isinstance(item, torch.nn.Module) else [item])
    by_job: dict[Job, list[Embedding]] = {}
    for embedding in dict.fromkeys(filter(None, map(embedding_of, found))):
        if embedding.gradients.owners:
            by_job.setdefault(table_of(embedding.weight, "weight").job, []).append(embedding)
    return [parameter for parameter in found if embedding_of(parameter) is None], by_job


def _dense_norm(dense: list[torch.Tensor], norm_type: float) -> torch.Tensor:
    gradients = [parameter.grad for parameter in dense if parameter.grad is not None]
    norm: Any = torch.nn.utils.get_total_norm(gradients, norm_type)
    whole: torch.Tensor = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # FSDP's
    return whole


def _row_norms(
    job: Job, embeddings: list[Embedding], norm_type: float, settings: str
) -> list[float]:
    with job.section(_OPERATION):
        with job.vote(_OPERATION) as vote:
            vote.signature = settings
            lookups: dict[Table, list[Lookup]] = {}  # of all the modules of each
            averaged = {}
            for embedding, averages in zip(embeddings, _averaged(embeddings), strict=True):
                averaged[table := table_of(embedding.weight, "weight")] = averages
                lookups.setdefault(table, []).extend(embedding.gradients.current().scaled())
            rows = list(map(for_reduction, lookups.values()))
            reduction = Reduction(vote, list(lookups), rows, list(averaged.values()))
        reduction.deliver()
        with job.vote(_OPERATION) as vote:
            sums = [part for part in reduction.sums() if part.numel()]
            norms = vote.share([float(torch.linalg.vector_norm(part, norm_type)) for part in sums])
    return [norm for of_rank in norms.value for norm in of_rank]


def _averaged(embeddings: list[Embedding]) -> list[bool]:
    owners = {optimizer for embedding in embeddings for optimizer in embedding.gradients.owners}
    groups = (group for optimizer in owners for group in optimizer.param_groups)
    summed = {handle for group in groups if group["reduce"] == "sum" for handle in group["params"]}
    return [embedding.gradients.handle not in summed for embedding in embeddings]
