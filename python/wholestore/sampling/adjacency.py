"""A CSR tensor with an entry for each edge, whose products are right on a GPU when edges repeat.

cuSPARSE needs each column at most once in a row. But the repeats cannot simply be merged: PyG takes
a mean by dividing by a row's number of entries, and layers such as GAT read an edge from each. So
the tensor keeps them, and only its products use a merged copy.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from wholestore import _torch

_NAMES = ("mm", "matmul", "mv", "addmm", "addmv")
_PRODUCTS = {
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in _NAMES),
    *(torch.Tensor.__matmul__, torch.Tensor.__rmatmul__, torch.Tensor.addmm_, torch.Tensor.addmv_),
    *(torch.sparse.mm, torch.sparse.addmm, torch.spmm, torch.nn.functional.linear),
}
_COMPRESSED = torch.sparse_csr, torch.sparse_csc


class Adjacency(torch.Tensor):
    """Casts, transposes and other compressed tensors that are made from one are of this class."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function in _PRODUCTS:
            options = {name: _merged(value) for name, value in (kwargs or {}).items()}
            return function(*map(_merged, args), **options)
        return _marked(_torch.without_torch_function(function, args, kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.layout == torch.sparse_csc:
            return torch.t, (self.t(),)
        return as_csr, (self.crow_indices(), self.col_indices(), self.values(), self.shape[1])

    def merged(self) -> torch.Tensor:
        """The same matrix as a plain tensor, with sorted and distinct columns."""
        if self.layout == torch.sparse_csc:
            return _merged(self.t()).t()  # type: ignore[no-any-return]
        (starts, columns, places), values = self._merging, self.values()
        exact = values.to(torch.promote_types(values.dtype, torch.float32))
        sums = exact.new_zeros(len(columns)).index_add(0, places, exact)
        return _plain_csr(starts, columns, sums.to(values.dtype), self.shape[1])

    @functools.cached_property
    def _merging(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The merged rows' starts and columns, and where each entry goes. The host waits once."""
        starts, columns, span = self.crow_indices(), self.col_indices(), max(self.shape[1], 1)
        rows = torch.repeat_interleave(starts.diff(), output_size=len(columns))
        keys, places = (rows.long() * span + columns).unique(return_inverse=True)
        firsts = torch.arange(len(starts), device=starts.device) * span
        return torch.searchsorted(keys, firsts), keys % span, places


def as_csr(
    starts: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, width: int
) -> torch.Tensor:
    """A row's columns may repeat, and lie in any order."""
    return _marked(_plain_csr(starts, columns, values, width))  # type: ignore[no-any-return]


def _plain_csr(
    starts: torch.Tensor, columns: torch.Tensor, values: torch.Tensor, width: int
) -> torch.Tensor:
    _spend_beta_warning()
    size = len(starts) - 1, width
    return torch.sparse_csr_tensor(starts, columns, values, size, check_invariants=False)


def _marked(value: Any) -> Any:
    """The CPU's kernels add up repeats themselves, so there it stays a plain tensor."""
    if type(value) is torch.Tensor and value.layout in _COMPRESSED and not value.is_cpu:
        value.__class__ = Adjacency  # `as_subclass` takes only strided tensors
    return value


def _merged(value: Any) -> Any:
    return value.merged() if isinstance(value, Adjacency) else value


@functools.cache
def _spend_beta_warning() -> None:
    """torch warns at a process's first CSR tensor, which our users could do nothing about."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1).to_sparse_csr()
