"""Many features' tables as one module."""

import functools
import operator
from collections.abc import Iterable, KeysView, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch

from wholestore._torch import own_parameter
from wholestore.device.cpu import Runtime
from wholestore.errors import (
    Explaining,
    InvalidIdError,
    InvalidTypeError,
    InvalidValueError,
    WholeStoreError,
)
from wholestore.nn.compiling.handles import CollectionStandIn
from wholestore.nn.embedding import TableModule, is_dense_tensor, outside_graphs
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.feature_modules import FeatureModules, check_member
from wholestore.nn.lookups.bag_arguments import (
    Bags,
    Given,
    check_bags,
    check_packed,
    feature_parts,
    single_ids,
)
from wholestore.nn.lookups.table_set import Check, TableSet
from wholestore.table.front.arguments import ArrayLike, as_ids, signed_keys
from wholestore.table.front.keyed_tensor import given_ids
from wholestore.table.front.prefetch import prefetch_rows
from wholestore.table.front.whole_tensor import table_of
from wholestore.tracing import traced

_OPERATION = "EmbeddingCollection"

_include_last_offset = operator.methodcaller("get", "include_last_offset")


class EmbeddingCollection(torch.nn.Module):
    """Looks up several features in one exchange and one native call.

    Args:
        embeddings: Each feature's `Embedding` or `EmbeddingBag`, of floats and of any width.
            Features may share one, which a state dict then has under the first of their names.

    Raises:
        InvalidTypeError: A value is no such module, or has a `forward` of its own.

    Example:
        >>> bag = ws.EmbeddingBag(ws.from_tensor(comm, torch.eye(3)), mode="max")
        >>> tables = ws.EmbeddingCollection({"basket": bag, "seen": bag})
        >>> tables({"basket": ([0, 2], [0])})["basket"].tolist()
        [[1.0, 0.0, 1.0]]
        >>> tables([0, 2, 1], [0, 2, 3]).tolist()
        [[1.0, 0.0, 1.0, 0.0, 1.0, 0.0]]
    """

    def __init__(self, embeddings: Mapping[str, TableModule]) -> None:
        super().__init__()
        with Explaining(_OPERATION):
            if not isinstance(embeddings, Mapping) or not embeddings:
                raise InvalidTypeError("it takes a dict such as {'user': embedding}")
            for name, embedding in embeddings.items():
                _check_feature(name, embedding)
        self._places = {name: place for place, name in enumerate(embeddings)}
        self.stand_in = CollectionStandIn.of(self)
        first_names = {embedding: name for name, embedding in reversed(list(embeddings.items()))}
        for name, embedding in embeddings.items():
            if first_names[embedding] == name:  # `add_module` would refuse such as "training"
                self._modules[name] = embedding
        self.feature_modules = FeatureModules(
            self._modules, [first_names[e] for e in embeddings.values()]
        )

    def __getitem__(self, feature: str) -> TableModule:
        return self.feature_modules[self._places[feature]]

    def keys(self) -> KeysView[str]:
        """The features' names, in the order in which they are packed."""
        return self._places.keys()

    def forward(
        self,
        features: Mapping[str, Any] | ArrayLike,
        offsets: ArrayLike = None,
        per_sample_weights: ArrayLike = None,
    ) -> Any:
        """Each given feature's rows, or for packed ids a row for each sample with all features.

        Collective if a table is, with the same features on all ranks. It raises as the modules do.

        Args:
            features: A dict of what each one's module takes: ids, or for bags also a tuple of the
                input, the offsets and perhaps the weights. Or the ids of all F features, packed
                one feature after another, each with B bags.
            offsets: With packed ids, where each of the F x B bags begins, and then the end.
            per_sample_weights: With packed ids, a factor for each. All features must be sums.
        """
        by_name = offsets is None and per_sample_weights is None
        inputs = features, offsets, per_sample_weights
        if torch.compiler.is_compiling():
            from wholestore.nn.compiling import traced_collection

            if by_name and self._joins_graph(features):
                places = [self._places[name] for name in features]
                rows = traced_collection.by_name(
                    self.stand_in, [*features], places, [*features.values()]
                )
                return dict(zip(features, rows, strict=True))
            if is_dense_tensor(offsets) and _are_tensors(inputs):
                return traced_collection.packed(self.stand_in, *inputs)
            if by_name:
                return outside_graphs(self._look_up)(features)
            return outside_graphs(self._look_up_packed)(*inputs)
        return self._look_up(features) if by_name else self._look_up_packed(*inputs)

    def prefetch(self, features: Mapping[str, Any] | ArrayLike, offsets: ArrayLike = None) -> None:
        """Starts reading rows from a `Disk` for a later lookup. It changes no result.

        Collective if a table is on a `Disk`, with the same features on all ranks.

        Args:
            features, offsets: As for that lookup.
        """
        outside_graphs(self._prefetch)(features, offsets)

    def _prefetch(self, features: Any, offsets: ArrayLike) -> None:
        known, is_packed = self._places, offsets is not None
        if not (is_packed or (isinstance(features, Mapping) and features.keys() <= known.keys())):
            form = f"prefetch takes a dict of {list(known)}, or packed ids"
            refuse(self, InvalidValueError(form))
        names = [name for name in known if is_packed or name in features]
        tables = [table_of(self[name].weight, "weight") for name in names]

        @functools.cache
        def packed() -> Sequence[torch.Tensor]:
            runtime = tables[0].runtime
            bounds = as_ids(offsets, runtime, "offsets").view(-1)
            starts = bounds[torch.arange(len(names)) * ((len(bounds) - 1) // len(names))]
            return as_ids(signed_keys(features), runtime).view(-1).tensor_split(starts.tolist())[1:]

        def ids_at(place: int) -> ArrayLike:
            given = packed()[place] if is_packed else features[names[place]]
            given = given[0] if isinstance(given, tuple) else given
            return given_ids(self[names[place]].table, given)

        prefetch_rows(tables, ids_at)

    def _joins_graph(self, features: Any) -> bool:
        if not isinstance(features, dict) or len(features) == 0:
            return False
        given = [each if isinstance(each, tuple) else (each,) for each in features.values()]
        return all(name in self._places for name in features) and all(map(_are_tensors, given))

    @traced("collection")
    def _look_up_packed(
        self, ids: ArrayLike, offsets: ArrayLike, weights: ArrayLike
    ) -> torch.Tensor:
        tables = self.feature_modules.prepared()
        if offsets is None or (type(ids) is not torch.Tensor and isinstance(ids, Mapping)):
            form = "it takes a dict of features by itself, or packed ids with their offsets"
            refuse(self, InvalidTypeError(form))

        def check() -> Given:
            given = signed_keys(ids) if tables.keyed else ids
            return check_packed(tables.runtime, tables.modes, given, offsets, weights)

        try:
            (rows,) = tables.look_up(_OPERATION, check)
        except InvalidIdError as error:
            _name_feature(error, self._places, tables, check)
            raise
        tables.runtime.hand_back(ids, offsets, weights)
        return rows

    @traced("collection")
    def _look_up(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        known, modules = self._places, self.feature_modules.modules
        if not isinstance(features, Mapping):
            form = f"it takes a dict of features, or ids and offsets, not {type(features).__name__}"
            refuse(self, InvalidTypeError(form))
        # In the collection's order, so that the ranks' dicts may differ in theirs.
        names, places = list(known), None
        if features.keys() != known.keys():
            if unknown := [name for name in features if name not in known]:
                refuse(self, InvalidValueError(f"it has no feature {unknown[0]!r}, only {names}"))
            if not features:
                return {}
            names = [name for name in known if name in features]
            places = tuple(map(known.__getitem__, names))
            modules = list(map(modules.__getitem__, places))
        prepared, inputs = (
            self.feature_modules.prepared(places),
            list(map(features.__getitem__, names)),
        )
        runtime = prepared.runtime
        others: list[object] = []  # which may be of another library than torch

        def check_one(place: int) -> Bags:
            given = inputs[place]
            others.extend(given if isinstance(given, tuple) else [given])
            return _checked(runtime, modules[place], given)

        def check() -> Given:
            if len(inputs) == 1:
                return [check_one(0)]
            lasts = map(_include_last_offset, map(vars, modules))
            return feature_parts(runtime, inputs, lasts, check_one)

        try:
            rows = dict(zip(names, prepared.look_up(_OPERATION, check), strict=True))
        except InvalidIdError as error:
            _name_feature(error, names, prepared, check)
            raise
        runtime.hand_back(*others)
        return rows if list(features) == names else {name: rows[name] for name in features}


def refuse(collection: EmbeddingCollection, error: Exception) -> NoReturn:
    """Raises in place of a lookup of all features, and so on all ranks if that is collective."""
    collection.feature_modules.prepared().refuse(_OPERATION, error)


def _are_tensors(inputs: tuple[object, ...]) -> bool:
    """All but the first may be missing."""
    given = *inputs[:1], *(each for each in inputs[1:] if each is not None)
    return len(given) > 0 and all(map(is_dense_tensor, given))


def _check_feature(name: object, embedding: object) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise InvalidValueError(f"a feature's name must be text without a dot, not {name!r}")
    check_member(name, embedding)


def _name_feature(error: Exception, names: Iterable[str], of: TableSet, check: Check) -> None:
    """The core knows only the id and the table's size."""
    with suppress(WholeStoreError):  # if this rank's input is wrong in another way too
        lookup = of.inspect(check)
        for place, (name, feature) in enumerate(zip(names, of.features, strict=True)):
            bound, (_, ids) = of.tables[feature.table].ids.bound, lookup.ids_of(place)
            if bound is not None and len(ids) and (ids.min() < 0 or int(ids.max()) >= bound):
                error.args = (f"{error}. This rank's feature {name!r} has an id out of range",)
                return


def _checked(runtime: Runtime, module: TableModule, given: Any) -> Bags:
    front = own_parameter(module, "weight").trained.front  # type: ignore[union-attr]
    if not isinstance(module, EmbeddingBag):
        return single_ids(given_ids(front, given), runtime)
    inputs = given if isinstance(given, tuple) else (given,)
    if inputs:
        inputs = given_ids(front, inputs[0]), *inputs[1:]
    return check_bags(runtime, module.mode, module.include_last_offset, *inputs)
