"""`max_norm`: shrinking rows as they are looked up."""

import contextlib
import math
import numbers

import torch

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.table.front.arguments import ArrayLike, as_ids, signed_keys
from wholestore.table.front.whole_tensor import WholeTensor, table_of


def check_max_norm(max_norm: object, norm_type: object, dtype: torch.dtype) -> None:
    if max_norm is None:
        return
    for name, value in (("max_norm", max_norm), ("norm_type", norm_type)):
        if not isinstance(value, numbers.Real) or not float(value) > 0:
            raise InvalidValueError(f"{name} must be a positive number, not {value!r}")
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise InvalidTypeError(f"max_norm needs floats of 16 bits or more, not {dtype}")


def renormed(
    weight: WholeTensor, ids: ArrayLike, max_norm: float, norm_type: float
) -> torch.Tensor:
    """Collective. The rows, which are also written back, as by `torch.embedding_renorm_`."""
    job = (table := table_of(weight, "weight")).job
    one_sided = job.size > 1 and not weight.collective
    # No rank may read a row while another writes it. Ranks that write one row write the same.
    with job.vote("max_norm") if one_sided else contextlib.nullcontext():
        rows = weight.gather(ids)
        if one_sided:
            table.runtime.synchronize()
    flat = rows.view(
        math.prod(rows.shape[: rows.dim() - weight.ndim + 1]), weight.shape[1:].numel()
    )
    precise = torch.promote_types(rows.dtype, torch.float32)
    norms = torch.linalg.vector_norm(flat, norm_type, dim=1, keepdim=True, dtype=precise)
    flat.mul_(torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1))
    if weight.frozen:
        return rows
    if table.keyed:  # into which a write would insert the keys that read as zeros
        keys, shrunk = as_ids(signed_keys(ids), table.runtime).view(-1), (norms > max_norm)[:, 0]
        weight.scatter(flat[shrunk].view(-1, *table.row.shape), keys[shrunk])
    else:
        weight.scatter(rows, ids)
    if job.size > 1:
        job.barrier("max_norm")
    return rows
