"""Indexing a weight by its rows, which is a lookup."""

from typing import Any

import torch

from wholestore.errors import InvalidIdError, InvalidTypeError, InvalidValueError
from wholestore.nn.lookups.lookup import look_up
from wholestore.nn.lookups.table_set import WeightUse
from wholestore.nn.weights.torch_functions import (
    UNHANDLED,
    Excerpt,
    LiveView,
    TorchCall,
    plain_copy,
)
from wholestore.nn.weights.trainable import Trainable
from wholestore.nn.weights.writes import write_rows
from wholestore.table.front.arguments import as_ids, as_tensor, signed_keys


def get_item(trained: Trainable, call: TorchCall) -> Any:
    head, rest = _split(call.args[1])
    if head is UNHANDLED:
        return UNHANDLED
    if isinstance(head, slice | int):
        return _view(trained, head)[(slice(None) if isinstance(head, slice) else 0, *rest)]
    ids = _ids(trained, head)
    if all(isinstance(item, slice) or item is Ellipsis for item in rest):
        rows = _rows(trained, ids)
        return rows[(*[slice(None)] * ids.dim(), *rest)] if rest else rows
    return _rows(trained, ids.reshape(-1))[(_places(ids), *rest)]


def get_keys(trained: Trainable, call: TorchCall) -> torch.Tensor:
    if isinstance(index := call.args[1], slice | tuple):
        raise InvalidTypeError(
            "a keyed table is indexed by keys alone; pass keys, such as local_keys(), and write "
            "weight[keys][:, columns]"
        )
    return _rows(trained, signed_keys(index))


def set_item(trained: Trainable, call: TorchCall, scatters: bool) -> Any:
    """If it `scatters`, whole rows are this rank's scatter. Any other write is collective."""
    index, values = call.args[1], plain_copy(call.args[2], "an assignment to rows")
    head, rest = _split(index)
    if head is UNHANDLED:
        return UNHANDLED
    if scatters and not rest:
        trained.front[head if isinstance(head, slice) else _ids(trained, head)] = values
    elif isinstance(head, slice | int):
        _view(trained, head)[(slice(None) if isinstance(head, slice) else 0, *rest)] = values
    else:
        ids, places = _ids(trained, head).unique(return_inverse=True)
        _view(trained, ids)[(places, *rest)] = values
    return None


def index_select(trained: Trainable, call: TorchCall) -> Any:
    if call.argument(1, "dim") not in (0, -1 - len(trained.table.row.shape)):
        return UNHANDLED
    ids = call.argument(2, "index")
    if ids.dim() > 1:
        raise InvalidValueError(f"index_select takes ids in one dimension, not {ids.dim()}")
    return _rows(trained, ids.reshape(-1))


def excerpt_of(trained: Trainable, rows: slice | torch.Tensor) -> Excerpt:
    """Of a slice, or of distinct ids."""
    table = trained.table
    if isinstance(rows, slice):
        span = range(table.count)[rows]
        rows = span.start + span.step * torch.arange(len(span), device=table.runtime.device)
    ids = rows
    return Excerpt(
        lambda: _rows(trained, ids),
        lambda values: write_rows(trained, ids, values),
        lambda: (table.version, trained.requires_grad, trained.lookup_dtype),
    )


def _rows(trained: Trainable, ids: Any) -> torch.Tensor:
    return look_up(WeightUse(trained, trained.table.ids.padding, None, 2.0, inserts=False), ids)


def _view(trained: Trainable, rows: slice | int | torch.Tensor) -> LiveView:
    if isinstance(rows, int):
        if not -trained.table.count <= rows < trained.table.count:
            raise InvalidIdError(f"id {rows} is out of range for {trained.table.count} rows")
        rows = slice(rows, rows + 1 or None)
    excerpt = excerpt_of(trained, rows)
    return LiveView.of(excerpt.rows(), excerpt, lambda values: values)


def _split(index: Any) -> tuple[Any, list[Any]]:
    """What picks the rows, and the rest. The first is UNHANDLED if it needs the whole table."""
    head, *rest = index if isinstance(index, tuple) and index else (index,)
    is_mask = getattr(head, "dtype", None) is torch.bool
    if head is None or head is Ellipsis or isinstance(head, bool | tuple):
        return UNHANDLED, rest
    if is_mask and head.dim() != 1:
        return UNHANDLED, rest
    if isinstance(head, torch.Tensor) and head.is_cpu and head.dim() == 0:
        return head.__index__(), rest  # of which torch gives a view too
    return head, rest


def _ids(trained: Trainable, head: Any) -> torch.Tensor:
    """A mask picks rows, and negative ids count from the end, as in torch."""
    count, runtime = trained.table.count, trained.table.runtime
    if str(getattr(head, "dtype", "")).endswith("bool") or _is_list_of_bools(head):
        mask = as_tensor("the mask", head)
        if mask.shape != (count,):
            raise InvalidIdError(f"a mask of {tuple(mask.shape)} does not fit {count} rows")
        return runtime.upload(mask.nonzero().view(-1))
    ids = as_ids(head, runtime).long()
    return torch.where((ids < 0) & (ids >= -count), ids + count, ids)


def _is_list_of_bools(head: Any) -> bool:
    return isinstance(head, list) and bool(head) and all(isinstance(item, bool) for item in head)


def _places(ids: torch.Tensor) -> torch.Tensor:
    return torch.arange(ids.numel(), device=ids.device).view(ids.shape)
