"""The module that pools bags of rows."""

from typing import Any, Self

import torch

from wholestore.comm.communicator import Communicator
from wholestore.errors import Explaining
from wholestore.nn.embedding import (
    TableModule,
    has_table,
    joins_graph,
    outside_graphs,
    settings_of,
    table_with,
    use_of,
    weight_for,
)
from wholestore.nn.lookups.lookup import check_bag_options, pool
from wholestore.table.front.arguments import ArrayLike
from wholestore.table.front.whole_tensor import WholeTensor


class EmbeddingBag(TableModule, torch.nn.EmbeddingBag):
    """`nn.EmbeddingBag` whose weight is a table. It is made and trains as an `Embedding` is.

    Args:
        num_embeddings: The number of rows of a new table. Or a table of floats, which is never
            copied, or another module's weight, to which this one is then tied.
        embedding_dim: The width of a new table.
        max_norm: Rows that are looked up are scaled down to this norm, in the table.
        norm_type: The p of that norm.
        scale_grad_by_freq: It must be False.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        include_last_offset: The offsets end in the number of ids.
        padding_idx: An id that counts as none.
        sparse, _weight, device, dtype, comm: As for `Embedding`.
        **table_options: As for `Embedding`.

    Raises:
        InvalidTypeError: The table does not hold floats.

    Example:
        >>> bag = ws.EmbeddingBag(ws.from_tensor(comm, torch.eye(3)), mode="sum")
        >>> bag([0, 1, 1, 2], [0, 3]).tolist()
        [[1.0, 2.0, 0.0], [0.0, 0.0, 1.0]]
    """

    def __init__(
        self,
        num_embeddings: int | WholeTensor,
        embedding_dim: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: ArrayLike = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        comm: Communicator | None = None,
        **table_options: Any,
    ) -> None:
        sizes = num_embeddings, embedding_dim
        made = weight_for("EmbeddingBag", sizes, _weight, padding_idx, dtype, comm, table_options)
        with Explaining("EmbeddingBag"):
            check_bag_options(made.trained.table, mode, scale_grad_by_freq)
        self._set_up(
            made,
            padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=False,
            sparse=bool(sparse),
            mode=mode,
            include_last_offset=bool(include_last_offset),
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: ArrayLike,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        *,
        comm: Communicator | None = None,
        **table_options: Any,
    ) -> Self:
        """A bag with the given rows. Collective, unless they are a table.

        Args:
            embeddings: A WholeTensor, which is used as it is, or rows for `from_tensor`.
            freeze: Keeps the rows from training.
            max_norm, norm_type, scale_grad_by_freq, mode, sparse: As for `EmbeddingBag`.
            include_last_offset, padding_idx: As for `EmbeddingBag`.
            comm: The ranks that hold a new table; by default those of `init`.
            **table_options: Those of `from_tensor`.
        """
        table = table_with("from_pretrained", embeddings, comm, table_options)
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        bag = cls(table, None, *settings, None, include_last_offset, padding_idx)
        return bag.requires_grad_(False) if freeze else bag

    def forward(
        self, input: ArrayLike, offsets: ArrayLike = None, per_sample_weights: ArrayLike = None
    ) -> torch.Tensor:
        """A row for each bag. Collective if the table is.

        Args:
            input: Ids, with a bag in each row, which may be jagged, or else flat.
            offsets: Where each bag of a flat `input` begins.
            per_sample_weights: A factor for each id of a sum. It takes a gradient.

        Raises:
            InvalidIdError: An id is out of range. On a GPU, a later call may raise it.
            InvalidValueError: The offsets are malformed, which on a GPU may show later too.
        """
        inputs = input, offsets, per_sample_weights
        if torch.compiler.is_compiling() and joins_graph(self, *inputs):
            from wholestore.nn.compiling import traced_weight

            pooling = self.mode, self.include_last_offset
            return traced_weight.bags(self.weight, settings_of(self), *pooling, *inputs)
        return outside_graphs(self._pool)(*inputs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _pool(self, *inputs: ArrayLike) -> torch.Tensor:
        if not has_table(self):
            return torch.nn.EmbeddingBag.forward(self, *inputs)
        return pool(use_of(self), self.mode, self.include_last_offset, *inputs)
