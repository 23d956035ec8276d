"""Batches for link-level tasks."""

from typing import Any

import torch

from wholestore.checks import MAX_NEGATIVES, one_of, whole_number
from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.topology import Topology, is_edge_type
from wholestore.loading.balance import Balance
from wholestore.loading.features import Features
from wholestore.loading.loader import BatchInputs, InputColumn, Loader, LoaderOptions
from wholestore.loading.negatives import NegativeDraws, Negatives
from wholestore.sampling.arguments import check_seed_times
from wholestore.sampling.batch_maker import Seeds
from wholestore.sampling.engine import Engine
from wholestore.sampling.exclusion import Hidden
from wholestore.sampling.native_steps import append_new
from wholestore.sampling.sampler import Sampler
from wholestore.table.front.arguments import ArrayLike, as_tensor, check_ids
from wholestore.table.front.whole_tensor import WholeTensor, read_local

_PAIR_FIELDS = ("edge_label_index", "edge_label")
_TRIPLET_FIELDS = ("src_index", "dst_pos_index", "dst_neg_index")


class LinkLoader(Loader):
    """A `NodeLoader` whose seeds are edges, each with negatives.

    Collective as a `NodeLoader` is. `edge_label_index` holds the batch's edges and then their
    negatives, as positions in `n_id`. `edge_label` is 1 or the row of `labels` for an edge, and 0
    for a negative; `is_negative` tells them apart. Triplets come as `src_index`, `dst_pos_index`
    and `dst_neg_index` instead. The first `batch_size` nodes are the pairs' ends, which are
    distinct unless the sampler is disjoint.

    Args:
        sampler: A `NeighborSampler` or a `ShadowSampler`.
        edges: An array of 2 x E, or a WholeTensor of E x 2. On a typed graph, `(edge_type, edges)`.
        labels: An array or a table with a row for each edge.
        negatives: A `Negatives`, or how many pairs of its source and a random node each edge gets.
        exclude: "auto" keeps the global batch's edges out of the sample, and their reverses where
            those exist, and draws others in their place. With edge times, earlier edges between the
            same two nodes stay. "self" drops all edges from the source to the target after the
            draw, "reverse" those back too, and None none.
        seed_time: For a temporal sampler, a time for each edge, which its ends and negatives take.
        batch_size, global_batch_size: Edges for each rank, or for all ranks together.
        shuffle, seed, drop_last, prefetch, balance: As for `NodeLoader`.
        features, seed_features, edge_features: As for `NodeLoader`.

    Raises:
        InvalidIdError: An end is no node.
        InvalidValueError: The labels or the times do not fit the edges, or "reverse" finds no
            reverse type.

    Example:
        >>> edges = torch.tensor([[1, 2, 3], [0, 0, 1]])
        >>> sampler = ws.NeighborSampler(ws.Graph.from_edges(comm, *edges), [10])
        >>> for batch in ws.LinkLoader(sampler, edges, negatives=2):
        ...     sources, targets = batch.n_id[batch.edge_label_index]
    """

    def __init__(
        self,
        sampler: Sampler,
        edges: ArrayLike,
        *,
        labels: ArrayLike = None,
        negatives: int | Negatives = 1,
        exclude: str | None = "auto",
        seed_time: ArrayLike = None,
        batch_size: int = 1024,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        prefetch: int = 2,
        balance: Balance = None,
        features: Features | None = None,
        seed_features: Features | None = None,
        edge_features: Features | None = None,
    ) -> None:
        self._counted = not isinstance(negatives, Negatives)
        self._triplets = isinstance(negatives, Negatives) and negatives.mode == "triplet"

        def check_inputs() -> tuple[dict[str, InputColumn], str]:
            topology, plan = self._maker.topology, self._maker.plan
            self._edge_type, rows = _check_edges(topology, edges)
            columns = {"edges": rows}
            if labels is not None and self._triplets:
                raise InvalidValueError("triplets have no labels; use mode='binary'")
            if labels is not None:
                columns["labels"] = _check_labels(labels, len(rows))
            if seed_time is not None:
                columns["seed_time"] = check_seed_times(plan, seed_time, len(rows)).cpu()
            elif plan.temporal:
                raise InvalidValueError("a temporal sampler needs seed_time=, one for each edge")
            given = negatives
            if not isinstance(given, Negatives):
                given = Negatives(whole_number("negatives", given, 0, MAX_NEGATIVES))
            timed, self._amount = seed_time is not None, given.amount
            self._negatives = NegativeDraws(topology, self._edge_type, given, timed, self._counted)
            self._hidden_types = _check_exclude(topology, self._edge_type, exclude)
            self._hides, self._replaces = bool(exclude), exclude == "auto"
            kinds = self._edge_type, given.mode, bool(given.filtered), self._counted
            return columns, f", negatives={given.amount}, exclude={exclude}, {kinds}"

        order = batch_size, global_batch_size, shuffle, seed, drop_last, prefetch, balance
        options = LoaderOptions(*order, features, seed_features, edge_features)
        fields = _TRIPLET_FIELDS if self._triplets else _PAIR_FIELDS
        super().__init__("LinkLoader", sampler, options, check_inputs, fields)

    def _read_graph(self) -> None:
        self._negatives.read_times()
        if self._replaces:
            self._hidden_types = self._maker.topology.with_reverses("LinkLoader", self._edge_type)

    def _hidden(self, whole: BatchInputs) -> dict[int, Hidden]:
        """The whole global batch's, so that a sample does not depend on how that is split."""
        hidden: dict[int, torch.Tensor] = {}
        timed = self._replaces and "seed_time" in whole.rows
        forward = whole.rows["edges"].T.long()
        back = forward.flip(0)
        for kind, turned in self._hidden_types:
            rows = back if turned else forward
            if timed and self._maker.topology.has_edge_times(kind):
                rows = torch.cat([rows, whole.rows["seed_time"][None]])
            hidden[kind] = torch.cat([hidden[kind], rows], 1) if kind in hidden else rows
        return {kind: Hidden(rows, self._replaces) for kind, rows in hidden.items()}

    def _ends(
        self, engine: Engine, part: BatchInputs
    ) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        _, source, target, _ = self._maker.topology.edges[self._edge_type]
        sources, targets = part.rows["edges"].T.long()
        times = part.rows["seed_time"].long() if "seed_time" in part.rows else None
        drawn = self._negatives.draw(
            engine, self._key(part.epoch), part.positions, part.first, sources, times
        )
        more_sources, more_targets, edges = drawn
        own = torch.arange(len(sources), device=sources.device)
        inputs = torch.cat([own, edges])
        target_ends = target, torch.cat([targets, more_targets]), inputs
        if self._triplets:
            return [(source, sources.contiguous(), own), target_ends]
        return [(source, torch.cat([sources, more_sources]), inputs), target_ends]

    def _seeds(self, engine: Engine, part: BatchInputs) -> tuple[dict[int, Seeds], dict[str, Any]]:
        ends, count = self._ends(engine, part), len(part.positions)
        times = part.rows["seed_time"].long() if "seed_time" in part.rows else None
        seeds: dict[int, Seeds] = {}
        index: list[torch.Tensor] = []
        for kind in dict.fromkeys(kind for kind, _, _ in ends):
            ids, inputs = zip(*(end[1:] for end in ends if end[0] == kind), strict=True)
            seeds[kind], places = self._number(kind, torch.cat(ids), torch.cat(inputs), times)
            index += places.split(list(map(len, ids)))
        fields: dict[str, Any] = {} if times is None else {"seed_time": times}
        if self._triplets:
            others = index[1][count:].view(int(self._amount), count).T.contiguous().squeeze(1)
            triplets = index[0], index[1][:count], others
            return seeds, fields | dict(zip(_TRIPLET_FIELDS, triplets, strict=True))

        labels, inputs = part.rows.get("labels"), ends[1][2]
        if labels is None:
            labels = torch.ones(count, dtype=torch.float32, device=inputs.device)
        zeros = labels.new_zeros((len(inputs) - count, *labels.shape[1:]))
        fields["edge_label_index"] = torch.stack(index)
        fields["edge_label"] = torch.cat([labels, zeros])
        fields["is_negative"] = torch.arange(len(inputs), device=inputs.device) >= count
        return seeds, fields if times is None else fields | {"edge_label_time": times[inputs]}

    def _number(
        self,
        kind: int,
        ids: torch.Tensor,
        inputs: torch.Tensor,
        times: torch.Tensor | None,
    ) -> tuple[Seeds, torch.Tensor]:
        """The seeds for the ends of one type, and each end's position among those."""
        plan = self._maker.plan
        if plan.disjoint and not (self._counted and plan.subgraph_type == "induced"):
            seeds = Seeds(ids, None if times is None else times[inputs], inputs)
            return seeds, torch.arange(len(ids), device=ids.device)
        if self._counted:
            ids, places = append_new(
                cpu_runtime(), ids[:0], ids, self._maker.topology.nodes[kind].size
            )
        else:  # sorted, as in PyG
            ids, places = ids.unique(return_inverse=True)
        return Seeds(ids), places


def _check_edges(topology: Topology, edges: ArrayLike) -> tuple[int, InputColumn]:
    """Their type, and a row for each."""
    kind = 0
    if (
        isinstance(edges, tuple)
        and len(edges) == 2
        and (edges[0] is None or is_edge_type(edges[0]))
    ):
        kind, edges = topology.edge_type(edges[0]), edges[1]
    elif topology.typed:
        raise InvalidTypeError(f"edges needs an edge type, as in ({topology.edges[0].name}, edges)")
    if isinstance(edges, WholeTensor):
        if edges.dtype not in (torch.int32, torch.int64) or edges.shape[1:] != (2,):
            raise InvalidTypeError(
                f"a table of edges has rows of two int32 or int64, unlike {edges}"
            )
        rows: InputColumn = edges
        ids = read_local(edges).T
    else:
        if isinstance(edges, list | tuple) and len(edges) == 2 and hasattr(edges[0], "shape"):
            edges = torch.stack([check_ids(ends, "edges").cpu() for ends in edges])
        ids = check_ids(edges, "edges").cpu()
        if ids.dim() != 2 or len(ids) != 2:
            raise InvalidValueError(f"edges must have the shape (2, edges), not {tuple(ids.shape)}")
        rows = ids.T
    for ends, node_type in zip(ids, topology.edges[kind][1:3], strict=True):
        check_nodes("edges", ends, topology.nodes[node_type].size)
    return kind, rows


def _check_exclude(
    topology: Topology, edge_type: int, exclude: str | None
) -> list[tuple[int, bool]]:
    """The types to hide the edges from, and whether turned round. "auto" finds more later."""
    if not exclude or one_of("exclude", exclude, ("auto", "self", "reverse")) != "reverse":
        return [(edge_type, False)] if exclude else []
    if (reverse := topology.reverse_of(edge_type)) is None:
        raise InvalidValueError(
            f"{topology.edges[edge_type].name} has no reverse type; name one rev_..., or pass "
            "exclude='auto'"
        )
    return [(edge_type, False), (reverse, True)]


def _check_labels(labels: ArrayLike, edges: int) -> InputColumn:
    rows = labels if isinstance(labels, WholeTensor) else as_tensor("labels", labels).cpu()
    if rows.shape[:1] != (edges,):
        raise InvalidValueError(
            f"labels must have a row for each of {edges} edges, not the shape {tuple(rows.shape)}"
        )
    return rows
