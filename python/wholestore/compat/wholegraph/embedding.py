"""Making embeddings. WholeGraph keeps their optimizers and caches in this module too."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from wholestore.checks import whole_number
from wholestore.compat.wholegraph._cache import (
    WholeMemoryCachePolicy,
    create_builtin_cache_policy,
    create_wholememory_cache_policy,
    destroy_wholememory_cache_policy,
    padding_of,
)
from wholestore.compat.wholegraph._checks import ArgumentError, check_dtype, check_kind
from wholestore.compat.wholegraph._create import check_sizes, create_table, creating, sizes_of
from wholestore.compat.wholegraph._embedding import (
    EmbeddingLookupFn,
    WholeMemoryEmbedding,
    WholeMemoryEmbeddingModule,
)
from wholestore.compat.wholegraph._optimizer import (
    WholeMemoryOptimizer,
    create_wholememory_optimizer,
    destroy_wholememory_optimizer,
)
from wholestore.compat.wholegraph._window import RoundRobin, Window
from wholestore.compat.wholegraph.comm import WholeMemoryCommunicator
from wholestore.compat.wholegraph.tensor import Files, WholeMemoryTensor, window_of

__all__ = [
    "EmbeddingLookupFn",
    "WholeMemoryCachePolicy",
    "WholeMemoryEmbedding",
    "WholeMemoryEmbeddingModule",
    "WholeMemoryOptimizer",
    "create_builtin_cache_policy",
    "create_embedding",
    "create_embedding_from_filelist",
    "create_wholememory_cache_policy",
    "create_wholememory_optimizer",
    "destroy_embedding",
    "destroy_wholememory_cache_policy",
    "destroy_wholememory_optimizer",
]

_log = logging.getLogger("wholestore")


def create_embedding(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    *,
    cache_policy: WholeMemoryCachePolicy | None = None,
    embedding_entry_partition: Iterable[int] | None = None,
    random_init: bool = False,
    gather_sms: int = -1,
    round_robin_size: int = 0,
    optimizer: WholeMemoryOptimizer | None = None,
) -> WholeMemoryEmbedding:
    """Collective. An embedding, of zeros by default.

    Args:
        comm: The ranks that hold it.
        memory_type: "continuous", "chunked", "distributed" or "hierarchy".
        memory_location: "cpu" or "cuda".
        dtype: The rows' dtype.
        sizes: The rows and their width.
        cache_policy: Gives each rank a cache.
        embedding_entry_partition: Each rank's row count. A cache policy cancels it.
        random_init: Draws from Xavier's uniform law over each rank's own rows.
        gather_sms: Has no effect.
        round_robin_size: Deals the rows out to the ranks in blocks of this many, unless it is 0.
        optimizer: Will train it, as in WholeGraph until 24.06.

    Raises:
        InvalidValueError: The sizes, dtype or placement cannot be used.

    Example:
        >>> emb = create_embedding(world, "distributed", "cpu", torch.float32, [1000, 64])
    """
    partition, deal = embedding_entry_partition, None
    with creating(comm):
        if len(shape := check_sizes(sizes)) != 2:
            raise ArgumentError(f"an embedding has two dimensions, not the sizes {shape}")
        if random_init and not check_dtype(dtype).is_floating_point:
            raise ArgumentError(f"random_init needs a float dtype, not {dtype}")
        if optimizer is not None:
            check_kind("optimizer", optimizer, WholeMemoryOptimizer)
        if cache_policy is not None:
            check_kind("cache_policy", cache_policy, WholeMemoryCachePolicy)
            if partition is not None:
                _log.warning("embedding_entry_partition is ignored, since there is a cache policy")
            partition = None
        if whole_number("round_robin_size", round_robin_size) and partition is not None:
            _log.warning("round_robin_size is ignored, since there is a partition")
        elif round_robin_size:
            deal = RoundRobin(shape[0], comm.get_size(), int(round_robin_size))
            shape[0] = deal.share * deal.ranks
    table = create_table(comm, memory_type, memory_location, dtype, shape, partition)
    window = replace(Window.of(table), cache_padding=padding_of(cache_policy), round_robin=deal)
    tensor = WholeMemoryTensor(comm, window)
    if cache_policy is not None:
        table.set_cache_policy(cache_policy.wmb_cache_policy)
    if random_init:
        with window.stored.job.publishing("create_embedding"):
            if (own := tensor.get_local_tensor()[0]).numel() > 0:
                torch.nn.init.xavier_uniform_(own)
    embedding = WholeMemoryEmbedding(tensor, cache_policy, deal)
    if optimizer is not None:
        optimizer.add_embedding(embedding)
    return embedding


def create_embedding_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: Files,
    dtype: torch.dtype,
    last_dim_size: int,
    *,
    cache_policy: WholeMemoryCachePolicy | None = None,
    embedding_entry_partition: Iterable[int] | None = None,
    gather_sms: int = -1,
    round_robin_size: int = 0,
    optimizer: WholeMemoryOptimizer | None = None,
) -> WholeMemoryEmbedding:
    """Collective. An embedding with the rows of raw files.

    Args:
        comm: The ranks that hold it.
        memory_type: "continuous", "chunked", "distributed" or "hierarchy".
        memory_location: "cpu" or "cuda".
        filelist: Raw files, whose rows are joined in this order.
        dtype: The rows' dtype.
        last_dim_size: The rows' width.
        cache_policy: Gives each rank a cache.
        embedding_entry_partition: Each rank's row count. A cache policy cancels it.
        gather_sms: Has no effect.
        round_robin_size: Deals the rows out to the ranks in blocks of this many, unless it is 0.
        optimizer: Will train it, as in WholeGraph until 24.06.

    Raises:
        InvalidValueError: A file is not a whole number of rows.
    """
    paths, sizes = sizes_of(comm, filelist, dtype, last_dim_size)
    embedding = create_embedding(
        comm,
        memory_type,
        memory_location,
        dtype,
        sizes,
        cache_policy=cache_policy,
        embedding_entry_partition=embedding_entry_partition,
        round_robin_size=round_robin_size,
        optimizer=optimizer,
    )
    deal = window_of(embedding.embedding_tensor).round_robin
    embedding.embedding_tensor.from_filelist(paths, 0 if deal is None else deal.block)
    return embedding


def destroy_embedding(wm_embedding: WholeMemoryEmbedding) -> None:
    """Closes an embedding and its optimizer's states.

    Args:
        wm_embedding: The embedding.
    """
    for tensor in (wm_embedding.embedding_tensor, *wm_embedding.optimizer_states.values()):
        tensor.table.close()
    wm_embedding.wmb_embedding = None
    wm_embedding.sparse_indices, wm_embedding.sparse_grads = [], []
