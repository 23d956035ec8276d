"""A sampler without its count of calls: all that loaders and integrations use of one."""

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from wholestore.device.cpu import Runtime
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import EdgeTables
from wholestore.graph.topology import Topology, unwrapped
from wholestore.sampling import subgraph_types
from wholestore.sampling.batch import Batch
from wholestore.sampling.buffers import BatchBuffers
from wholestore.sampling.engine import Engine
from wholestore.sampling.engine_types import (
    RandomState,
    SampleCall,
    SampledNodes,
    SamplePlan,
    Subgraph,
)
from wholestore.sampling.exclusion import Hidden, hiding
from wholestore.sampling.mapped_engine import MappedEngine
from wholestore.sampling.owner_engine import OwnerEngine
from wholestore.sampling.split_batch import sample_part


class Seeds(NamedTuple):
    """Those of one node type."""

    ids: torch.Tensor
    times: torch.Tensor | None = None
    inputs: torch.Tensor | None = None  # what `batch.batch` calls each, if not its own number

    def on(self, runtime: Runtime) -> "Seeds":
        """As a sample needs them: contiguous int64, on the rank's device."""
        return Seeds._make(c if c is None else runtime.upload(c, torch.int64) for c in self)


class Sample(NamedTuple):
    """A loader's batch until it is handed out. It has one form for plain and typed graphs."""

    subgraph: Subgraph
    fields: dict[str, Any]  # of the batch as a whole
    features: dict[str, dict[Any, torch.Tensor]]  # by name, and then by the name of their type

    def values(self) -> list[object]:
        """Every tensor in it, among others."""
        nodes, edges, _ = self.subgraph
        features = map(dict.values, self.features.values())
        return list(itertools.chain(*nodes, *edges, self.fields.values(), *features))


class BatchMaker:
    def __init__(self, topology: Topology, plan: SamplePlan, seed: int) -> None:
        self.topology, self.plan, self.seed = topology, plan, seed
        self._tables = [EdgeTables(edges.csc, plan.window) for edges in topology.edges]
        self._buffers, self._collective = BatchBuffers(topology), topology.collective
        exchanged = any(tables.offsets.exchanges for tables in self._tables)
        self._engine: type[Engine] = OwnerEngine if exchanged else MappedEngine

    def section(self) -> AbstractContextManager[None, None]:
        """Samples of a collective graph take turns with the job's other calls."""
        return self.topology.job.section("sample") if self._collective else nullcontext()

    def engine(self, thorough: bool = False) -> Engine:
        """For one `with` block, which is collective if the graph is, and lies in a `section`."""
        # With replacement, a node whose only edge is hidden comes short, and most batches have one.
        thorough = thorough or self.plan.replace
        return self._engine(self.topology, self._tables, self._buffers, thorough)

    def has_edge_ids(self, edge_type: int) -> bool:
        """Not if a batch's edges of that type include reverses from another."""
        others = (kind for kind in range(len(self.topology.edges)) if kind != edge_type)
        mixed = self.plan.subgraph_type == "bidirectional" and edge_type in map(
            self.topology.reverse_of, others
        )
        return self.plan.edge_ids and not mixed

    def sample(
        self,
        engine: Engine,
        seeds: Mapping[int, Seeds],
        state: RandomState,
        hidden: Mapping[int, Hidden] = {},
        everyones: Mapping[int, Seeds] | None = None,
    ) -> Subgraph:
        """`everyones` are the seeds of a global batch, of which this is to be a part."""
        plan = self.plan
        start, call = self._start(engine, seeds), SampleCall(plan, state)
        if hidden:
            call = hiding(call, engine.runtime, hidden)
        if plan.disjoint:
            start, call = self._apart(start, seeds, call)
        if everyones is None or plan.disjoint or len(set(plan.fanouts)) < 2:
            subgraph = engine.sample(start, call)
        else:
            subgraph = sample_part(engine, start, self._start(engine, everyones), call)
        if plan.subgraph_type == "induced":
            subgraph = subgraph_types.induced(engine, subgraph, call)
        elif plan.subgraph_type == "bidirectional":
            subgraph = subgraph_types.bidirectional(self.topology, subgraph, call)
        if plan.disjoint and (named := [s.inputs for s in seeds.values() if s.inputs is not None]):
            inputs = torch.cat(named)
            nodes = [n._replace(groups=inputs.take(n.groups)) for n in subgraph.nodes]  # type: ignore[arg-type]
            subgraph = subgraph._replace(nodes=nodes)
        return subgraph

    def as_batch(
        self,
        subgraph: Subgraph,
        fields: Mapping[str, Any] = {},
        features: Mapping[str, Mapping[Any, torch.Tensor]] = {},
    ) -> Batch:
        """From the parts of a `Sample`. Only here does a plain graph's batch lose its one type."""
        by_node, by_edge, plan = self.topology.by_node_type, self.topology.by_edge_type, self.plan
        ids, groups, node_counts = zip(*subgraph.nodes, strict=True)
        ends, edge_ids, edge_counts = zip(*subgraph.edges, strict=True)
        batch = Batch(
            by_node(ids),
            by_edge(ends),
            by_edge(edge_ids) if plan.edge_ids else None,
            by_node(node_counts),
            by_edge(edge_counts),
            by_hop=plan.subgraph_type == "directional",
            by_target=subgraph.by_target,
        )
        if plan.disjoint:
            batch["batch"] = by_node(groups)
        if fields:
            vars(batch).update(fields)
        for name, by_type in features.items():
            batch[name] = unwrapped(by_type)
        return batch

    def _start(self, engine: Engine, seeds: Mapping[int, Seeds]) -> list[SampledNodes]:
        types = range(len(self.topology.nodes))
        none = engine.runtime.empty((0,), torch.int64) if len(seeds) < len(types) else None
        lists = [seeds[kind].ids if kind in seeds else none for kind in types]
        return [SampledNodes(ids, None, [ids.shape[0]]) for ids in lists if ids is not None]

    def _apart(
        self, start: list[SampledNodes], seeds: Mapping[int, Seeds], call: SampleCall
    ) -> tuple[list[SampledNodes], SampleCall]:
        """Gives each seed a group. They are numbered in the order of `seeds`."""
        counts = [len(given.ids) for given in seeds.values()]
        groups, span = sum(counts), max(node_set.size for node_set in self.topology.nodes)
        if groups * span >= 2**61:
            raise InvalidValueError(f"{groups} seeds are too many for {span} nodes; use fewer")
        numbers = torch.arange(groups, device=start[0].ids.device)
        parts = dict(zip(seeds, numbers.split(counts), strict=True))
        start = [n._replace(groups=parts.get(kind, n.ids)) for kind, n in enumerate(start)]
        times = [given.times for given in seeds.values() if given.times is not None]
        return start, call._replace(groups=groups, times=torch.cat(times) if times else None)
