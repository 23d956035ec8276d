"""The tables whose rows a loader adds to each batch."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from wholestore import _torch
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.topology import Topology
from wholestore.loading.prefetch import can_prefetch
from wholestore.nn.embedding import Embedding, outside_graphs
from wholestore.nn.feature_modules import FeatureModules
from wholestore.nn.lookups.bag_arguments import single_ids
from wholestore.nn.weights.trainable import TRAINABLE_DTYPES
from wholestore.sampling.batch_maker import BatchMaker, Sample
from wholestore.table.front.prefetch import prefetch_rows
from wholestore.table.front.whole_tensor import WholeTensor, read_local, table_of
from wholestore.table.gather import gather_together
from wholestore.table.table import Table

Source = WholeTensor | Embedding
Features = Mapping[str, Source] | Mapping[Any, Mapping[str, Source]]
Versions = Mapping[int, int]  # of tables, by their place among the features

_BATCH_FIELDS = (
    *("n_id", "edge_index", "e_id", "batch_size", "num_sampled_nodes", "num_sampled_edges"),
    *("input_id", "loss_weight", "to"),
)


class _Feature(NamedTuple):
    argument: str
    kind: Any  # the name of its node or edge type
    position: int  # of that type in the graph
    name: str
    source: Source

    def ids(self, sample: Sample) -> Any:
        if self.argument == "edge_features":
            return sample.subgraph.edges[self.position].ids
        ids, _, counts = sample.subgraph.nodes[self.position]
        return ids[: counts[0]] if self.argument == "seed_features" else ids

    def put(self, sample: Sample, rows: torch.Tensor) -> None:
        sample.features.setdefault(self.name, {})[self.kind] = rows


class FeatureSet:
    def __init__(
        self, maker: BatchMaker, fields: Collection[str], groups: Mapping[str, Features | None]
    ) -> None:
        """`fields` are those that the loader adds."""
        plan, self._features = maker.plan, list[_Feature]()
        reserved = {*_BATCH_FIELDS, *fields, *["batch"] * plan.disjoint}
        reserved.update(("seed_time", "edge_label_time") if plan.temporal else ())
        taken: set[tuple[Any, str]] = set()
        for argument, group in groups.items():
            for feature in () if group is None else _listed(maker.topology, argument, group):
                if feature.name in reserved or (feature.kind, feature.name) in taken:
                    raise InvalidValueError(
                        f"a batch already has {feature.name!r}; choose another name"
                    )
                _check_source(maker, feature)
                self._features.append(feature)
                taken.add((feature.kind, feature.name))
        self._tables = {
            place: table_of(feature.source, feature.name)
            for place, feature in enumerate(self._features)
            if isinstance(feature.source, WholeTensor)
        }
        self._embeddings = {
            place: feature.source
            for place, feature in enumerate(self._features)
            if isinstance(feature.source, Embedding)
        }
        self._modules = FeatureModules(self._embeddings, list(self._embeddings))
        job = maker.topology.job
        self._may_go_ahead = [p for p, table in self._tables.items() if can_prefetch(job, table)]
        self._paged = {
            place: table
            for place, (*_, name, source) in enumerate(self._features)
            for table in [table_of(getattr(source, "weight", source), name)]
            if table.shards.paged and can_prefetch(job, table)
        }

    @property
    def collective(self) -> bool:
        """Whether reading the tables may be."""
        tables = *self._tables.values(), *self._paged.values()
        return any(not table.placement.mapped for table in tables)

    def versions(self) -> Versions:
        return {place: table.version for place, table in self._tables.items()}

    def steady(self) -> Iterator[Versions]:
        """For each batch that is asked for, the tables that have not changed since the last.

        The others would most likely have to be read again.
        """
        earlier = self.versions()
        while True:
            now = self.versions()
            yield {p: now[p] for p in self._may_go_ahead if now[p] == earlier[p]}
            earlier = now

    def read_ahead(self, sample: Sample, versions: Versions) -> None:
        """Adds the rows of those tables, in one exchange. A `Disk` starts to read the others'."""
        if later := [place for place in self._paged if place not in versions]:
            ids = [self._features[place].ids(sample) for place in later]
            prefetch_rows([self._paged[place] for place in later], ids.__getitem__)
        if versions:
            self._put(sample, versions, gather_together("gather", self._gathers(sample, versions)))

    def complete(self, sample: Sample, versions: Versions) -> None:
        """When the batch is handed out. Adds all other rows, in one exchange.

        Those of a table that has changed since `versions` may be old or torn, and are replaced.
        """
        shared = []
        for number, (place, embedding) in enumerate(self._embeddings.items()):
            if _shares_exchange(embedding):
                shared.append((number, place))
            else:
                self._features[place].put(sample, embedding(self._features[place].ids(sample)))
        changed = [place for place, now in self.versions().items() if now != versions.get(place)]
        if shared:
            numbers, places = zip(*shared, strict=True)
            rows = outside_graphs(self._look_up)(sample, numbers, places, changed)
            self._put(sample, [*places, *changed], rows)
        elif changed:
            rows = outside_graphs(gather_together)("gather", self._gathers(sample, changed))
            self._put(sample, changed, rows)

    def _look_up(
        self, sample: Sample, numbers: tuple[int, ...], places: Iterable[int], changed: list[int]
    ) -> list[torch.Tensor]:
        prepared = self._modules.prepared(numbers)
        parts = [single_ids(self._features[p].ids(sample), prepared.runtime) for p in places]
        return prepared.look_up("gather", lambda: parts, self._gathers(sample, changed))

    def _gathers(self, sample: Sample, places: Iterable[int]) -> list[tuple[Table, torch.Tensor]]:
        return [(self._tables[place], self._features[place].ids(sample)) for place in places]

    def _put(self, sample: Sample, places: Iterable[int], found: list[torch.Tensor]) -> None:
        for place, rows in zip(places, found, strict=True):
            self._features[place].put(sample, rows)

    def __repr__(self) -> str:
        return (
            f"features {[f.name if f.kind is None else (f.kind, f.name) for f in self._features]}"
        )


def _shares_exchange(embedding: Embedding) -> bool:
    """Whether that spares a vote, and gives all that a call of the module would."""
    return (
        embedding.table.collective
        and embedding.table.dtype in TRAINABLE_DTYPES
        and not embedding.scale_grad_by_freq
        and getattr(embedding.forward, "__func__", None) is Embedding.forward
        and not _torch.has_module_hooks(embedding)
    )


def _listed(topology: Topology, argument: str, group: Any) -> Iterator[_Feature]:
    of_edges = argument == "edge_features"
    is_by_type = topology.typed or (isinstance(group, Mapping) and None in group)
    by_type = group if is_by_type else {None: group}
    if not isinstance(by_type, Mapping) or not all(
        isinstance(t, Mapping) for t in by_type.values()
    ):
        first = (topology.edges if of_edges else topology.nodes)[0].name
        example = f"{{{first!r}: {{'x': table}}}}" if topology.typed else "{'x': table}"
        raise InvalidTypeError(f"{argument} must be a dict such as {example}")
    position_of = topology.edge_type if of_edges else topology.node_type
    for kind, tables in by_type.items():
        yield from (_Feature(argument, kind, position_of(kind), *table) for table in tables.items())


def _check_source(maker: BatchMaker, feature: _Feature) -> None:
    (argument, kind, position, name, source), topology = feature, maker.topology
    where = f"{argument}[{name!r}]" if kind is None else f"{argument}[{kind!r}][{name!r}]"
    if not isinstance(source, WholeTensor | Embedding):
        raise InvalidTypeError(
            f"{where} must be a WholeTensor or an Embedding, not {type(source).__name__}; make one "
            "with from_tensor()"
        )
    if argument != "edge_features":
        needed = topology.nodes[position].size
        fact = f"{needed} nodes"
    elif not maker.plan.edge_ids:
        raise InvalidValueError("edge_features needs a sampler that was made with edge_ids=True")
    elif not maker.has_edge_ids(position):
        raise InvalidValueError(f"{where}: reverses from another type have no edge ids")
    else:
        own = read_local(topology.edges[position].csc.edge_ids)
        needed = int(own.max()) + 1 if len(own) else 0
        fact = f"an edge with the id {needed - 1}"
    table = table_of(source.table if isinstance(source, Embedding) else source, name)
    if table.count < needed and not table.keyed:  # to which any id is a key
        raise InvalidValueError(f"{where} has {table.count} rows, but the graph has {fact}")
