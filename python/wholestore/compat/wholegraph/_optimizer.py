"""The optimizer, in both generations of its API."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

import wholestore as ws
from wholestore.compat.wholegraph._checks import check_kind, checking
from wholestore.compat.wholegraph._embedding import WholeMemoryEmbedding
from wholestore.compat.wholegraph._rules import OptimizerRule
from wholestore.compat.wholegraph._window import Window
from wholestore.compat.wholegraph.comm import (
    WholeMemoryCommunicator,
    get_global_communicator,
    native_of,
    tables_of,
)
from wholestore.compat.wholegraph.tensor import WholeMemoryTensor, window_of
from wholestore.table.front.cache_policy import prepare_for_training


class WholeMemoryOptimizer:
    """Trains embeddings. `create_wholememory_optimizer` makes it.

    Args:
        global_comm: All ranks.
        rule: The update and its settings.
    """

    def __init__(self, global_comm: WholeMemoryCommunicator, rule: OptimizerRule) -> None:
        self.global_comm = global_comm
        self.embeddings: list[WholeMemoryEmbedding] = []
        self.wmb_opt: OptimizerRule | None = rule

    def add_embedding(self, wm_embedding: WholeMemoryEmbedding) -> None:
        """Collective over the embedding's ranks. Makes its states, and trains it from then on.

        Args:
            wm_embedding: The embedding.

        Raises:
            InvalidValueError: It holds integers, or has an optimizer already.
        """
        check_kind("wm_embedding", wm_embedding, WholeMemoryEmbedding)
        rule, weight = self._rule(), wm_embedding.embedding_tensor
        table = window_of(weight).stored
        with checking(table.job, "add_embedding", True):
            if wm_embedding.wmb_optimizer is not None:
                raise ws.InvalidValueError("the embedding has an optimizer already")
            if not weight.dtype.is_floating_point:
                raise ws.InvalidValueError(f"a table of {weight.dtype} cannot be trained")
        prepare_for_training(table, "add_embedding")
        wm_embedding.optimizer_states = {name: _state(weight, name) for name in rule.state_names}
        table.job.barrier("add_embedding")
        wm_embedding.wmb_optimizer = rule
        wm_embedding.dummy_input.requires_grad_(True)
        self.embeddings.append(wm_embedding)

    def step(self, lr: float) -> None:
        """Collective over all ranks. Applies the queued gradients, and ends in a barrier.

        Args:
            lr: The learning rate.
        """
        self._rule()
        for embedding in self.embeddings:
            if embedding.wmb_embedding is not None:
                embedding.apply_gradients(lr)
        self.global_comm.barrier()

    def _rule(self) -> OptimizerRule:
        if self.wmb_opt is None:
            raise ws.ClosedError("the optimizer was destroyed; create it again")
        return self.wmb_opt


def create_wholememory_optimizer(
    embeddings: WholeMemoryEmbedding | Iterable[WholeMemoryEmbedding] | str = (),
    optimizer_type: str | Mapping[str, float] | None = None,
    param_dict: Mapping[str, float] | None = None,
) -> WholeMemoryOptimizer:
    """Collective. An optimizer for some embeddings.

    Until 24.06 it took only the last two arguments, which works too.

    Args:
        embeddings: One, or several.
        optimizer_type: "sgd", "adam", "adagrad" or "rmsprop".
        param_dict: `weight_decay`, and the rule's own of `epsilon`, `beta1`, `beta2`, `adam_w` and
            `alpha`.

    Example:
        >>> optimizer = create_wholememory_optimizer(emb, "adam", {})
        >>> optimizer.step(0.01)
    """
    if isinstance(embeddings, str):
        given = param_dict if optimizer_type is None else optimizer_type
        embeddings, optimizer_type, param_dict = (), embeddings, given  # type: ignore[assignment]
    check_kind("param_dict", {} if param_dict is None else param_dict, Mapping)
    rule = OptimizerRule(optimizer_type, param_dict or {})  # type: ignore[arg-type]
    optimizer = WholeMemoryOptimizer(get_global_communicator(), rule)
    for embedding in embeddings if isinstance(embeddings, Iterable) else [embeddings]:
        optimizer.add_embedding(embedding)
    return optimizer


def destroy_wholememory_optimizer(optimizer: WholeMemoryOptimizer) -> None:
    """Stops its embeddings from queueing gradients. They keep their states.

    Args:
        optimizer: The optimizer.
    """
    for embedding in optimizer.embeddings:
        embedding.dummy_input.requires_grad_(False)
    optimizer.embeddings, optimizer.wmb_opt = [], None


def _state(weight: WholeMemoryTensor, name: str) -> WholeMemoryTensor:
    like, comm, window = weight.table, weight.get_comm(), window_of(weight)
    table = ws.create_tensor(
        native_of(comm),
        like.memory_type,
        like.memory_location,
        torch.float32,
        [len(like), 2 if name == "beta12t" else like.shape[1]],
        partition=window.stored.partition.counts,
    )
    if name == "beta12t":
        table.local().fill_(1)
    tables_of[comm].add(table)
    return WholeMemoryTensor(comm, replace(window, table=table, spans=Window.of(table).spans))
