"""Making an embedding with random rows."""

import math
from collections.abc import Iterable, Sequence

import torch

from wholestore.checks import seed_bits
from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.memory.placement import Place, choose_placement
from wholestore.nn.embedding import Embedding
from wholestore.nn.initial_rows import fill_with_normal, zero_row
from wholestore.nn.lookups.max_norm import check_max_norm
from wholestore.table.front.cache_policy import CachePolicy
from wholestore.table.front.create import build, check_shape, describe, draw_seed
from wholestore.table.front.whole_tensor import WholeTensor
from wholestore.table.ids.ranges import RangeIds


@collective("create_embedding")
def create_embedding(
    comm: Communicator,
    memory_type: str,
    memory_location: str | Place,
    dtype: torch.dtype,
    sizes: Sequence[int],
    *,
    cache_policy: CachePolicy | None = None,
    partition: Iterable[int] | None = None,
    random_init: bool = True,
    seed: int | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
) -> Embedding:
    """Collective. An embedding over a new table.

    Args:
        comm: The ranks that hold the table.
        memory_type: "continuous", "chunked", "distributed", "hierarchy" or "auto".
        memory_location: "cpu", "cuda" or a `Disk`.
        dtype: Only floats train. Integer rows start as zeros.
        sizes: The number of rows, and then the shape of one.
        cache_policy: The size of a cache of hot rows on each rank.
        partition: Each rank's number of rows; by default they are even.
        random_init: Rows of D numbers are normal with variance 1/D. Without it, they are zeros.
        seed: A row's values depend on it and on the row's id alone. By default it is drawn from
            rank 0's torch generator.
        padding_idx: A row that starts as zeros and gets no gradient.
        max_norm: Rows that are looked up are scaled down to this norm, in the table.
        norm_type: The p of that norm.

    Raises:
        InvalidValueError: A size or the partition is wrong, or the ranks cannot share this type.
        MismatchError: The ranks passed different arguments.
        OutOfMemoryError: The table does not fit.

    Example:
        >>> users = ws.create_embedding(comm, "auto", "cpu", torch.float32, [1000, 16])
        >>> optimizer = ws.optim.Adam(users, lr=0.01)
        >>> users([3, 141]).square().sum().backward()
        >>> optimizer.step()
    """
    operation = "create_embedding"
    job = job_of(comm, operation)
    with job.vote(operation) as vote:
        owners, row = check_shape(job, dtype, sizes, partition)
        padding = None if padding_idx is None else RangeIds(job, owners).pad(padding_idx)
        check_max_norm(max_norm, norm_type, dtype)
        random = bool(random_init) and (dtype.is_floating_point or dtype.is_complex)
        seed = seed_bits(seed) if random and seed is not None else None
        vote.signature = f"{describe(owners, row, cache_policy)}, {random_init=}, {seed=}"
        vote.signature += f", {padding_idx=}, {max_norm=}"
        if random and seed is None:
            drawn = draw_seed(vote)

    def fill(weight: WholeTensor) -> None:
        fill_with_normal(weight, drawn.value[0] if seed is None else seed, math.prod(row.shape))
        zero_row(weight, padding)

    placement = choose_placement(job, operation, memory_type, memory_location)
    weight = build(job, operation, placement, owners, row, fill if random else None, cache_policy)
    return Embedding(weight, padding_idx=padding, max_norm=max_norm, norm_type=norm_type)
