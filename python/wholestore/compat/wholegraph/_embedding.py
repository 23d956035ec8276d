"""The embedding, and its module."""

from contextlib import suppress
from typing import Any

import torch

import wholestore as ws
from wholestore.bindings.optimizer import UpdatePlan
from wholestore.compat.wholegraph._cache import WholeMemoryCachePolicy
from wholestore.compat.wholegraph._checks import ArgumentError, check_kind, checking, id_vector
from wholestore.compat.wholegraph._files import (
    Load,
    own_part_file,
    part_files,
    read_files,
    write_files,
)
from wholestore.compat.wholegraph._rules import OptimizerRule, check_number
from wholestore.compat.wholegraph._window import RoundRobin
from wholestore.compat.wholegraph.tensor import WholeMemoryTensor, window_of
from wholestore.formats.open import PathLike
from wholestore.formats.wholegraph_parts import WEIGHT
from wholestore.nn.optimizers.reduction import Reduction
from wholestore.nn.optimizers.rule import TrainedTable
from wholestore.nn.optimizers.stacks import Stacks
from wholestore.table.call_gradient import CallGradient, Trace
from wholestore.table.front.arguments import as_ids, as_tensor


class WholeMemoryEmbedding:
    """A table that can be trained. `create_embedding` makes it.

    Args:
        tensor: Its rows.
        cache_policy: That of its cache, if it has one.
        round_robin: How its rows are dealt to the ranks, if they are.
    """

    def __init__(
        self,
        tensor: WholeMemoryTensor,
        cache_policy: WholeMemoryCachePolicy | None,
        round_robin: RoundRobin | None,
    ) -> None:
        self.embedding_tensor = tensor
        self.wmb_embedding: ws.WholeTensor | None = tensor.table
        self.wmb_cache_policy = cache_policy
        self.adjust_cache = cache_policy is not None
        self.wmb_optimizer: OptimizerRule | None = None
        self.optimizer_states: dict[str, WholeMemoryTensor] = {}
        self.dummy_input = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.need_apply = False
        self.sparse_indices: list[torch.Tensor] = []
        self.sparse_grads: list[torch.Tensor] = []
        self._window, self._round_robin = window_of(tensor), round_robin
        self._counts = {"step": 0}
        self._job = self._window.stored.job

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and their width."""
        return self.embedding_tensor.shape

    def dim(self) -> int:
        """Always 2."""
        return self.embedding_tensor.dim()

    def get_embedding_tensor(self) -> WholeMemoryTensor:
        """Its rows, as they are stored."""
        return self.embedding_tensor

    def need_grad(self) -> bool:
        """True until it is destroyed."""
        return self.wmb_embedding is not None

    def gather(
        self,
        indice: torch.Tensor,
        *,
        is_training: bool = False,
        force_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """The rows of some ids. Collective if the table is.

        Args:
            indice: The rows' ids, in one dimension.
            is_training: Makes the rows a leaf, whose gradient is for `add_gradients`.
            force_dtype: Casts the rows, between floats or between integers.

        Raises:
            InvalidIdError: An id lies past the end.
        """
        if self._round_robin is not None:
            with self._window.checking("gather"):
                indice = self._round_robin.table_ids(id_vector(indice))
        rows = self.embedding_tensor.gather(indice, force_dtype=force_dtype)
        self.need_apply = self.need_apply or is_training
        return rows.requires_grad_(is_training and rows.is_floating_point())

    def add_gradients(self, indice: torch.Tensor, grad_outputs: torch.Tensor) -> None:
        """Queues gradients for the next step. Neither argument is copied.

        Args:
            indice: The rows' ids, in one dimension.
            grad_outputs: A row for each id.
        """
        self.sparse_indices.append(indice)
        self.sparse_grads.append(grad_outputs)
        self.need_apply = True

    def apply_gradients(self, lr: float) -> None:
        """Collective, even on a rank without gradients. Takes a step, and ends in a barrier.

        Args:
            lr: The learning rate.

        Raises:
            InvalidValueError: It has no optimizer.
        """
        queued = list(zip(self.sparse_indices, self.sparse_grads, strict=True))
        states = {name: state.table for name, state in self.optimizer_states.items()}
        job, table = self._job, self._window.stored

        with job.section("step"):
            self.sparse_indices, self.sparse_grads, self.need_apply = [], [], False
            try:
                with checking(job, "step", True):
                    table.writable()
                    if self.wmb_optimizer is None:
                        raise ws.InvalidValueError(
                            "the embedding has no optimizer; create one first"
                        )
                    if any(len(state) != table.count for state in states.values()):
                        raise ws.InvalidValueError("the table was resized without these states")
                    rule = self.wmb_optimizer.for_step(check_number("lr", lr))
                    tables = UpdatePlan([TrainedTable.of(table, rule, states, self._counts)]).begin(
                        [rule]
                    )
                    gradients = [self._checked(*pair) for pair in queued]
                with job.vote("step") as vote:
                    reduction = Reduction(vote, Stacks([table], averaged=[False]), gradients)
                reduction.deliver()
                reduction.update(tables, lambda: None)
            except ws.OutOfMemoryError:  # no row has moved, so the step may be tried again
                for pair in queued:
                    self.add_gradients(*pair)
                raise
        job.raise_deferred()

    def set_adjust_cache(self, adjust_cache: bool) -> None:
        """Sets `adjust_cache`.

        Args:
            adjust_cache: Has no effect on the cache.
        """
        self.adjust_cache = bool(adjust_cache) and self.wmb_cache_policy is not None

    def writeback_all_cache(self) -> None:
        """Collective. A cache never holds the only copy of a write, so this is a barrier."""
        self._job.barrier("writeback_all_cache")

    def drop_all_cache(self) -> None:
        """Collective. Empties the cache, and ends in a barrier."""
        if self.wmb_cache_policy is not None:
            self.embedding_tensor.table.set_cache_policy(self.wmb_cache_policy.wmb_cache_policy)
        self._job.barrier("drop_all_cache")

    def get_optimizer_state_names(self) -> list[str]:
        """Such as `m`, `v` and `beta12t` for Adam."""
        return list(self.optimizer_states)

    def get_optimizer_state(self, state_name: str) -> WholeMemoryTensor:
        """One of the optimizer's tables.

        Args:
            state_name: One of `get_optimizer_state_names()`.
        """
        if state_name not in self.optimizer_states:
            raise ws.InvalidValueError(
                f"the embedding has no state {state_name!r}; it has {list(self.optimizer_states)}"
            )
        return self.optimizer_states[state_name]

    def save(self, file_prefix: PathLike) -> None:
        """Collective. Writes the rows and each state as part files.

        Args:
            file_prefix: The start of the part files' paths.
        """
        tables = {WEIGHT: self.embedding_tensor, **self.optimizer_states}
        parts = [
            (window_of(tensor), own_part_file(self._job, f"{file_prefix}_{name}"))
            for name, tensor in tables.items()
        ]
        write_files(self._job, "save", parts)

    def load(
        self,
        file_prefix: PathLike,
        *,
        ignore_embedding: bool = False,
        part_count: int | None = None,
        allow_padding: bool = False,
    ) -> None:
        """Collective. Reads what `save` wrote.

        Args:
            file_prefix: The start of the part files' paths.
            ignore_embedding: Reads only the optimizer's states.
            part_count: How many parts there are; by default one for each rank.
            allow_padding: Takes files that have more rows than the table.

        Raises:
            InvalidValueError: The files hold too few rows, or too many.
        """
        with checking(self._job, "load", True):
            if self._round_robin is not None and part_count not in (None, self._job.size):
                raise ws.InvalidValueError(
                    f"round robin orders the rows by the number of ranks, so {part_count} parts "
                    f"would give {self._job.size} ranks the wrong rows; run on {part_count}"
                )
        tables = (
            {} if ignore_embedding else {WEIGHT: self.embedding_tensor}
        ) | self.optimizer_states
        loads = [
            Load(
                window_of(tensor),
                part_files(self._job, f"{file_prefix}_{name}", part_count),
                allow_padding,
            )
            for name, tensor in tables.items()
        ]
        read_files(self._job, "load", loads)

    def _checked(self, ids: torch.Tensor, rows: torch.Tensor) -> CallGradient:
        ids, rows = id_vector(ids), as_tensor("gradients", rows)
        if rows.shape != (shape := (len(ids), self.shape[1])):
            raise ArgumentError(f"gradients must have the shape {shape}, not {tuple(rows.shape)}")
        ids = ids if self._round_robin is None else self._round_robin.table_ids(ids)
        return CallGradient(
            Trace.of_rows(self._window.stored, as_ids(ids, self._job.runtime)), rows
        )


class EmbeddingLookupFn(torch.autograd.Function):
    """The lookup whose backward queues the rows' gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        indice: torch.Tensor,
        dummy_input: torch.Tensor,
        wm_embedding: WholeMemoryEmbedding,
        is_training: bool = False,
        force_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Gathers the rows. Collective if the table is.

        Args:
            ctx: Autograd's.
            indice: The rows' ids, in one dimension.
            dummy_input: The embedding's, which makes autograd call `backward`.
            wm_embedding: The embedding.
            is_training: Whether gradients are queued.
            force_dtype: Casts the rows, between floats or between integers.
        """
        ctx.embedding = wm_embedding if is_training and dummy_input.requires_grad else None
        if ctx.embedding is not None:
            with suppress(Exception):  # the gather raises it again, on every rank
                ctx.ids = indice = id_vector(indice).clone()
        return wm_embedding.gather(indice, force_dtype=force_dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_outputs: torch.Tensor) -> tuple[None, ...]:
        if ctx.embedding is not None:
            # Autograd may make this memory some parameter's gradient too, which then changes.
            rows = grad_outputs.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            ctx.embedding.add_gradients(ctx.ids, rows)
        return (None,) * 5


class WholeMemoryEmbeddingModule(torch.nn.Module):
    """A module without parameters or state. In training mode, `backward` queues the rows'
    gradients.

    Args:
        wm_embedding: The embedding.
    """

    def __init__(self, wm_embedding: WholeMemoryEmbedding) -> None:
        super().__init__()
        check_kind("wm_embedding", wm_embedding, WholeMemoryEmbedding)
        self.wm_embedding = wm_embedding

    def forward(self, indice: torch.Tensor, force_dtype: torch.dtype | None = None) -> torch.Tensor:
        """The rows of some ids. Collective if the table is.

        Args:
            indice: The rows' ids, in one dimension.
            force_dtype: Casts the rows, between floats or between integers.
        """
        embedding = self.wm_embedding
        rows: torch.Tensor = EmbeddingLookupFn.apply(  # type: ignore[no-untyped-call]
            indice, embedding.dummy_input, embedding, self.training, force_dtype
        )
        return rows
