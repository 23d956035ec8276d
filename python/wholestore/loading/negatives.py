"""Pairs of nodes to set against a batch's edges."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import NamedTuple

import torch

from wholestore.bindings.graph import draw_below
from wholestore.checks import MAX_NEGATIVES, one_of
from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.topology import NodeSet, Topology
from wholestore.sampling.engine import Engine
from wholestore.sampling.engine_types import Sets
from wholestore.table.front.arguments import ArrayLike, as_tensor

_REDRAWS = 8  # then the source's edges are looked up, which reads all edges of the type
_TARGETS_AT_ONCE = 2**18
_STEPS = 2**53


@dataclass(frozen=True, eq=False)
class Negatives:
    """How a `LinkLoader` draws negatives.

    Args:
        amount: How many for each edge. With "binary" it may be a fraction.
        mode: "triplet" draws other targets for the edge's source, and "binary" both ends.
        weight: One for each node of the targets' type. By default all are equally likely.
        source_weight: Likewise for the sources, with "binary".
        filtered: Makes sure that no negative is an edge of the graph. The loader then raises for a
            source that has an edge to every possible target.

    Raises:
        InvalidValueError: Triplets were given a fraction or `source_weight`.

    Example:
        >>> negatives = ws.Negatives(5, mode="triplet", filtered=True)
    """

    amount: float
    _: KW_ONLY
    mode: str = "triplet"
    weight: ArrayLike = None
    source_weight: ArrayLike = None
    filtered: bool = False

    def __post_init__(self) -> None:
        with Explaining("Negatives"):
            triplet = one_of("mode", self.mode, ("binary", "triplet")) == "triplet"
            if not isinstance(self.amount, numbers.Real) or isinstance(self.amount, bool):
                raise InvalidTypeError(f"amount must be a number, not {self.amount!r}")
            if not 0 <= self.amount <= MAX_NEGATIVES:
                raise InvalidValueError(f"amount must be 0 to {MAX_NEGATIVES}, not {self.amount}")
            if triplet and self.amount % 1:
                raise InvalidValueError(f"triplets need a whole amount, not {self.amount}")
            if triplet and self.source_weight is not None:
                raise InvalidValueError("triplets keep their source, so take no source_weight")


class Pairs(NamedTuple):
    """On the host."""

    sources: torch.Tensor
    targets: torch.Tensor
    edges: torch.Tensor  # for which of the batch's edges each was drawn


class NegativeDraws:
    """A negative depends on the epoch's key and on its edge's position in the input alone."""

    def __init__(
        self, topology: Topology, edge_type: int, given: Negatives, timed: bool, by_edge: bool
    ) -> None:
        """`by_edge` lists each edge's negatives together, and not all first ones first."""
        _, source, target, _ = topology.edges[edge_type]
        self._edge_type, self._given, self._by_edge = edge_type, given, by_edge
        self._amount = Fraction(float(given.amount)).limit_denominator(2**20)
        self._targets = NodeDraws(topology.nodes[target], "weight", given.weight, timed)
        self._sources = None
        if given.mode == "binary":
            nodes = topology.nodes[source]
            self._sources = NodeDraws(nodes, "source_weight", given.source_weight, timed)

    def read_times(self) -> None:
        """Collective if the graph is."""
        for draws in (self._targets, self._sources) if self._amount else ():
            if draws is not None:
                draws.read_times()

    def draw(
        self,
        engine: Engine,
        key: int,
        positions: torch.Tensor,
        first: int,
        sources: torch.Tensor,
        times: torch.Tensor | None,
    ) -> Pairs:
        """For the edges at `positions` of the input, which are a global batch's from `first` on."""
        edges, turns = self._turns(first, len(positions))
        numbers = positions[edges] * math.ceil(self._amount) + turns
        times = None if times is None else times[edges]
        pairs = Pairs(sources[edges], torch.empty_like(edges), edges)
        open_ = torch.arange(len(edges), device=CPU)
        for attempt in range(_REDRAWS):
            its_times = None if times is None else times[open_]
            pairs.targets[open_] = self._targets.draw(key, 2 * attempt, numbers[open_], its_times)
            if self._sources is not None:
                drawn = self._sources.draw(key, 2 * attempt + 1, numbers[open_], its_times)
                pairs.sources[open_] = drawn
            if not self._given.filtered:
                return pairs
            open_ = open_[self._real(engine, pairs.sources[open_], pairs.targets[open_])]
            if not engine.anyone(len(open_) > 0):
                return pairs

        stubborn = pairs.sources[open_].unique()
        found_sources, found_targets = self._out_edges(engine, stubborn)
        for pair in open_.tolist():
            source, time = int(pairs.sources[pair]), None if times is None else int(times[pair])
            taken = found_targets[found_sources == source]
            target = self._targets.draw_except(key, 2 * _REDRAWS, int(numbers[pair]), time, taken)
            if target is None:
                raise InvalidValueError(
                    f"node {source} has an edge to every node that could be its negative; leave "
                    "its edges out, or pass filtered=False"
                )
            pairs.targets[pair] = target
        return pairs

    def _turns(self, first: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each negative's edge, and which of that edge's negatives it is."""
        amount, places = self._amount, torch.arange(first, first + count + 1, device=CPU)
        counts = (-(-places * amount.numerator // amount.denominator)).diff()
        wanted = torch.arange(math.ceil(amount), device=CPU) < counts[:, None]
        if self._by_edge:
            edges, turns = wanted.nonzero().T
        else:
            turns, edges = wanted.T.nonzero().T
        return edges.contiguous(), turns

    def _real(self, engine: Engine, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Which of the pairs are edges."""
        upload, count = engine.runtime.upload, len(sources)
        sets = torch.arange(count, device=engine.runtime.device)
        ends = Sets(upload(sources), sets), Sets(upload(targets), sets)
        return engine.induce(self._edge_type, *ends, count).centres.cpu().bincount().nonzero()[:, 0]

    def _out_edges(self, engine: Engine, sources: torch.Tensor) -> torch.Tensor:
        """2 x E, of sources that are sorted."""
        members, found = engine.runtime.upload(sources), []
        count = self._targets.count
        for first in range(0, count, _TARGETS_AT_ONCE):
            end = min(first + _TARGETS_AT_ONCE, count) if len(sources) else first
            targets = torch.arange(first, end, device=members.device)
            ends = (Sets(ids, torch.zeros_like(ids)) for ids in (members, targets))
            edges = engine.induce(self._edge_type, next(ends), next(ends), 1)
            found.append(torch.stack([members[edges.members], targets[edges.centres]]).cpu())
        return torch.cat(found, 1)


class NodeDraws:
    """Random nodes of one type: uniformly or by weight, among those that exist at a given time.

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
