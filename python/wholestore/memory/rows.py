"""Rows that this rank's processor reads and writes directly."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch

from wholestore.bindings import constants
from wholestore.bindings import rows as native
from wholestore.device.cpu import Runtime
from wholestore.memory.row_format import RowFormat, element_of, is_fused

NEGATIVE, ABSENT = constants.SKIP_NEGATIVE, constants.SKIP_ABSENT
ABSENT_ID = constants.ABSENT_ID


class Rows:
    """A mapped table, a shard or a buffer. All tensors are contiguous and on the rank's device."""

    def __init__(self, runtime: Runtime, row: RowFormat, view: native.TableView) -> None:
        self.runtime, self.row, self.view = runtime, row, view

    @classmethod
    def at(cls, runtime: Runtime, row: RowFormat, count: int, address: int, keep: object) -> Self:
        view = native.TableView(count, row.size, element_of(row.dtype), keep, address)
        return cls(runtime, row, view)

    @classmethod
    def of(cls, runtime: Runtime, tensor: torch.Tensor) -> Self:
        row = RowFormat(tensor.dtype, tuple(tensor.shape[1:]))
        return cls.at(runtime, row, len(tensor), tensor.data_ptr(), tensor)

    @classmethod
    def in_pieces(
        cls,
        runtime: Runtime,
        row: RowFormat,
        addresses: Sequence[int],
        starts: Sequence[int],
        keep: object,
        on_host: bool,
    ) -> Self:
        """The rows from each of the `starts` on lie at its address."""
        origins = [a - start * row.size for a, start in zip(addresses, starts[:-1], strict=True)]
        arrays = runtime.constant(np.array([*origins, *starts], np.int64).tobytes())
        on_device, bounds = arrays.view(torch.int64).split([len(origins), len(starts)])
        layout = starts[-1], row.size, element_of(row.dtype), keep, 0
        view = native.TableView(*layout, on_device, native.PartitionView(bounds, 0))
        view.on_host = on_host
        return cls(runtime, row, view)

    def gather(self, ids: torch.Tensor, out: torch.Tensor, skips: int = 0) -> None:
        dtype = out.dtype
        if is_fused(self.row.dtype, dtype):
            native.gather(self.runtime.backend, self.view, ids, out, element_of(dtype), skips)
            return
        stored = self.runtime.empty(out.shape, self.row.dtype)
        self.gather(ids, stored, skips)
        if skips & ABSENT:
            cast = Rows.of(self.runtime, stored.view(ids.numel(), *self.row.shape).to(dtype))
            places = torch.arange(ids.numel(), device=ids.device)
            cast.gather(places.masked_fill_(ids.flatten() == ABSENT_ID, ABSENT_ID), out, ABSENT)
        else:
            out.copy_(stored)

    def take(self, ids: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = self.runtime.empty((*ids.shape, *self.row.shape), dtype or self.row.dtype)
        self.gather(ids, out)
        return out

    def scatter(
        self,
        ids: torch.Tensor,
        values: torch.Tensor,
        assume_unique: bool,
        turns: native.Turns | None = None,
    ) -> None:
        if not is_fused(values.dtype, self.row.dtype):
            values = self.runtime.upload(values, self.row.dtype)
        element = element_of(values.dtype)
        native.scatter(self.runtime.backend, self.view, ids, values, element, assume_unique, turns)

    def add(
        self, ids: torch.Tensor, values: torch.Tensor, turns: native.Turns | None = None
    ) -> None:
        values = self.runtime.upload(values, self.row.dtype)
        native.scatter_add(self.runtime.backend, self.view, ids, values, turns)

    def prepare_write(
        self, ids: torch.Tensor, values: torch.Tensor, adds: bool, turns: native.Turns | None = None
    ) -> Callable[..., None]:
        """`scatter` or `add`, as a call that allocates nothing and reads `ids` only then.

        A GPU's scatter may be given a part and the number of parts, and then writes only that.
        """
        backend, view = self.runtime.backend, self.view
        if adds or not is_fused(values.dtype, self.row.dtype):
            values = self.runtime.upload(values, self.row.dtype)
        workspace = native.write_workspace(backend, view, ids, adds)
        if adds:
            return lambda: native.scatter_add(backend, view, ids, values, turns, workspace)
        arguments = backend, view, ids, values, element_of(values.dtype), False, turns, workspace
        return functools.partial(native.scatter, *arguments)
