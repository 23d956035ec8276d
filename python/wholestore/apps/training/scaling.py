"""Bringing raw columns of features to one scale."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import wholestore as ws
from wholestore.table.front.create import rows_per_chunk

_MOST_ROWS = 2**15  # that are measured
_BYTES_AT_ONCE = 2**20
_TOLERATED = 4  # times off a scale of 1
_MOST_DEVIATIONS = 10
_LEAST_WORDS = 4  # in a row of a bag
_SPREAD_OF_WORDS = 16  # times off the typical one


def evenly_spaced(ids: np.ndarray, most: int) -> np.ndarray:
    return ids if len(ids) <= most else ids[np.linspace(0, len(ids) - 1, most).astype(np.int64)]


def measure_columns(
    comm: ws.Communicator, x: ws.WholeTensor, nodes: np.ndarray
) -> list[list[float]]:
    """Collective. Each column's centre and scale among those nodes; nothing if all are in scale.

    A column that is mostly zeros keeps them, and is measured by its other values. Its deviation
    would make a rare word of a bag count many times as much as a common one.
    """
    nodes, step = evenly_spaced(nodes, _MOST_ROWS), rows_per_chunk(8 * x.shape[1], _BYTES_AT_ONCE)
    origin = x.gather(nodes[:1]).double()[0]  # so that a large mean does not drown the deviation
    sums = origin.new_zeros(4, len(origin))
    for start in range(0, len(nodes), step * comm.size):
        rows = x.gather(nodes[start : start + step * comm.size][comm.rank :: comm.size]).double()
        shifted = rows - origin
        sums += torch.stack([t.sum(0) for t in (shifted, shifted**2, rows != 0, rows**2)])
    dist.all_reduce(sums, group=comm.group)
    shift, shifted_squares, filled, squares = sums / len(nodes)
    deviation = (shifted_squares - shift**2).clamp(min=0).sqrt()
    size = torch.where(filled == 0, 1, (squares / filled).sqrt())  # of the values that are not 0
    keeps_zeros = (filled < 0.5) | (deviation == 0)
    centre, scale = (
        torch.where(keeps_zeros, 0, origin + shift),
        torch.where(keeps_zeros, size, deviation),
    )
    near_zero = centre.abs() <= _TOLERATED * scale
    words, length = _bag_of_words(size, filled, near_zero)
    centre[words], scale[words] = 0, 1 if _near(length, 1, _SPREAD_OF_WORDS) else length
    if (_near(scale, 1, _TOLERATED) & near_zero).all():
        return []
    return torch.stack([centre, scale]).float().tolist()


def _bag_of_words(
    size: torch.Tensor, filled: torch.Tensor, eligible: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """Its columns, if there is one, and the length of a typical row of them.

    They share one unit. A scale for each would undo their weights, and rest on a few nodes.
    """
    sparse = (filled > 0) & (filled < 0.5)
    typical = size[sparse].median()
    words = eligible & (_near(size, typical, _SPREAD_OF_WORDS) | (filled == 0))
    if not (filled * (words & sparse)).sum() >= _LEAST_WORDS:
        return torch.zeros_like(words), 1.0
    return words, float(typical * (filled * words).sum().sqrt())


def _near(value: Any, other: Any, times: float) -> Any:
    return (value <= other * times) & (value >= other / times)


def rescale(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """In place, by what `measure_columns` gave."""
    return rows.sub_(columns[0]).div_(columns[1]).clamp_(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
