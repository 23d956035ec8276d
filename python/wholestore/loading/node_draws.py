"""Random nodes of one type, on the host."""

import torch

from wholestore.bindings.graph import draw_below
from wholestore.device.host import CPU
from wholestore.errors import InvalidValueError
from wholestore.graph.topology import NodeSet
from wholestore.table.front.arguments import ArrayLike, as_tensor

_STEPS = 2**53


class NodeDraws:
    """Uniformly or by weight, among the nodes that exist at a given time.

    Each draw has a number, and depends on that and on its key and stream alone.
    """

    def __init__(self, nodes: NodeSet, name: str, weight: ArrayLike, timed: bool) -> None:
        self.count, self._table = nodes.size, nodes.times if timed else None
        self._weights = None if weight is None else _check_weights(name, weight, nodes.size)
        self._sums = None if self._weights is None else self._weights.cumsum(0)
        self._by_time: tuple[torch.Tensor, torch.Tensor] | None = None  # the times, and their nodes

    def read_times(self) -> None:
        """Collective if their table is. In order of time, those that exist are a prefix."""
        if self._table is not None:
            times, order = self._table[:].cpu().long().sort(stable=True)
            self._by_time = times, order
            self._sums = None if self._weights is None else self._weights[order].cumsum(0)

    def draw(
        self, key: int, stream: int, numbers: torch.Tensor, times: torch.Tensor | None
    ) -> torch.Tensor:
        if self._by_time is None and self._sums is None:
            draw_below(self.count, key, stream, nodes := numbers.clone())
            return nodes
        ends = torch.full_like(numbers, self.count)
        if self._by_time is not None and times is not None:
            ends = torch.searchsorted(self._by_time[0], times, right=True)
        totals = ends.double() if self._sums is None else self._sums[ends - 1] * (ends > 0)
        if times is not None and (totals == 0).any():
            raise InvalidValueError(
                f"no node can be a negative at the time {int(times[totals == 0].max())}, since all "
                "come later or have the weight 0"
            )
        points = _uniform(key, stream, numbers) * totals
        if self._sums is None:
            places = points.long()
        else:
            places = torch.searchsorted(self._sums, points, right=True)
        return places if self._by_time is None else self._by_time[1][places]

    def draw_except(
        self, key: int, stream: int, number: int, time: int | None, taken: torch.Tensor
    ) -> int | None:
        """One node that is not `taken`, or None if there is none."""
        ones = torch.ones(self.count, dtype=torch.float64, device=CPU)
        weights = (ones if self._weights is None else self._weights).index_fill(0, taken, 0)
        if self._by_time is not None and time is not None:
            times, order = self._by_time
            weights[order[times > time]] = 0
        if (sums := weights.cumsum(0))[-1] == 0:
            return None
        point = _uniform(key, stream, torch.tensor([number], device=CPU)) * sums[-1]
        return int(torch.searchsorted(sums, point, right=True))


def _uniform(key: int, stream: int, numbers: torch.Tensor) -> torch.Tensor:
    """In [0, 1), so that a product with a total stays below that total."""
    draw_below(_STEPS, key, stream, steps := numbers.clone())
    return steps.double() / _STEPS


def _check_weights(name: str, given: ArrayLike, nodes: int) -> torch.Tensor:
    weights = as_tensor(name, given, torch.float64).to(CPU, torch.float64)
    if weights.shape != (nodes,):
        raise InvalidValueError(
            f"{name} must have one for each of {nodes} nodes, not the shape {tuple(weights.shape)}"
        )
    if not ((weights >= 0).all() and 0 < weights.sum() < torch.inf):
        raise InvalidValueError(f"{name} must be finite, with none negative and not all 0")
    return weights
