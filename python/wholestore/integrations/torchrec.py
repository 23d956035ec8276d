"""TorchRec's `EmbeddingBagCollection` over wholestore's tables."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torchrec.modules import embedding_modules
from torchrec.modules.embedding_configs import EmbeddingBagConfig, data_type_to_dtype
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from wholestore._torch import children_of
from wholestore.comm.communicator import Communicator, job_of, live_communicator
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.collection import EmbeddingCollection, refuse
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.feature_modules import FeatureModules
from wholestore.nn.table_wise import TableSize, partitions_for
from wholestore.persist.export.unshard import PLAIN_FORMS, PlainForm, Replacements
from wholestore.table.front.create import create_tensor

__all__ = ["EmbeddingBagCollection"]

_OPERATION = "EmbeddingBagCollection"
_MODES = {"SUM": "sum", "MEAN": "mean"}


class EmbeddingBagCollection(torch.nn.Module):
    """TorchRec's collection, with its results and its state dict's keys, over sharded tables.

    Collective. An optimizer from `wholestore.optim` trains the rows, and the model needs no other
    sharding. Where ranks cannot map each other's rows, small tables each lie whole at one rank.

    Args:
        tables: TorchRec's configs. Rows start as each one's `init_fn` makes them.
        is_weighted: Whether the input has a weight for each id.
        device: A GPU puts the tables in the GPUs' memory, unless there is a `memory_location`. The
            tables are made at once even for "meta", and results always come on the rank's device.
        comm: By default the live communicator.
        memory_type: As for `create_tensor`.
        memory_location: As for `create_tensor`; by default "cpu".
        **table_options: Its other options.

    Raises:
        InvalidValueError: Tables share a name, or pool in a way that is not offered.

    Example:
        >>> config = EmbeddingBagConfig(1000, 16, name="items", feature_names=["history"])
        >>> pooled = EmbeddingBagCollection([config])(features)["history"]
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | int | None = None,
        *,
        comm: Communicator | None = None,
        memory_type: str = "auto",
        memory_location: Any = None,
        **table_options: Any,
    ) -> None:
        super().__init__()
        comm = live_communicator(_OPERATION) if comm is None else comm
        job = job_of(comm, _OPERATION)
        with job.vote(_OPERATION):
            self._configs, self._is_weighted = list(tables), bool(is_weighted)
            _check_configs(self._configs, self._is_weighted)
            on_gpu = device is not None and torch.device(device).type == "cuda"
            dtypes = [data_type_to_dtype(config.data_type) for config in self._configs]
        location = memory_location or ("cuda" if on_gpu else "cpu")
        options = {"memory_type": memory_type, "memory_location": location, **table_options}
        sizes = [
            TableSize(config.num_embeddings, config.embedding_dim * dtype.itemsize, True)
            for config, dtype in zip(self._configs, dtypes, strict=True)
        ]
        partitions = partitions_for(job, _OPERATION, sizes, options)
        self._device, self.embedding_bags = comm.device, torch.nn.ModuleDict()
        features: list[tuple[str, str, EmbeddingBag]] = []
        for config, dtype, partition in zip(self._configs, dtypes, partitions, strict=True):
            shape = config.num_embeddings, config.embedding_dim
            options["partition"] = partition
            rows = create_tensor(comm, dtype=dtype, sizes=shape, **options)
            bag = EmbeddingBag(rows, mode=_MODES[config.pooling.name], include_last_offset=True)
            bag.reset_parameters(init=config.init_fn)
            self.embedding_bags[config.name] = bag
            if not config.feature_names:  # as TorchRec's models expect
                config.feature_names = [config.name]
            features += [(feature, config.name, bag) for feature in config.feature_names]
        self._features = [feature for feature, _, _ in features]
        uses = Counter(self._features)
        self._keys = [f"{f}@{table}" if uses[f] > 1 else f for f, table, _ in features]
        self._widths = [bag.embedding_dim for _, _, bag in features]
        # For errors. The place keeps them apart, and ours may hold no dot.
        self._names = [f"{key} ({n})".replace(".", "_") for n, key in enumerate(self._keys)]
        bags = {name: bag for name, (_, _, bag) in zip(self._names, features, strict=True)}
        collection, names = EmbeddingCollection(bags), [table for _, table, _ in features]
        children_of(collection).clear()  # it looks up whatever `embedding_bags` holds
        collection.feature_modules = FeatureModules(children_of(self.embedding_bags), names)
        # In a tuple, since as a submodule it would put each table in the state dict again.
        self._collection = (collection,)

    @property
    def device(self) -> torch.device:
        """The rank's, on which results come."""
        return self._device

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """The configs that it was made from."""
        return self._configs

    def is_weighted(self) -> bool:
        """Whether the input has a weight for each id."""
        return self._is_weighted

    def reset_parameters(self) -> None:
        """Collective. New rows from each config's `init_fn`."""
        for config, bag in zip(self._configs, self.embedding_bags.values(), strict=True):
            bag.reset_parameters(init=config.init_fn)  # type: ignore[operator]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Each feature's pooled rows, side by side, in float32. Collective if the tables are.

        Args:
            features: The bags. Features that no table names are passed over. With
                `inverse_indices`, each feature may have its own number of bags.

        Raises:
            InvalidValueError: A table's feature is missing, or the features differ in their
                number of bags and have no `inverse_indices`.
        """
        (tables,), kind = self._collection, type(features)
        if not isinstance(features, KeyedJaggedTensor):
            refuse(tables, InvalidTypeError(f"it takes a KeyedJaggedTensor, not a {kind.__name__}"))
        inverse = features.inverse_indices_or_none()
        if features.keys() != self._features:
            features = self._in_order(features)
        weights = features.weights_or_none() if self._is_weighted else None
        if self._is_weighted and weights is None:
            refuse(tables, InvalidValueError("is_weighted is set, but the input has no weights"))
        if inverse is None and not features.variable_stride_per_key():
            rows = tables(features.values(), features.offsets(), weights)
        else:
            rows = self._look_up_unequal(features, weights, inverse)
        return KeyedTensor(self._keys, self._widths, rows.float())

    def _in_order(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        places = self._places_in("the input", features.keys())
        if torch.compiler.is_compiling():
            return features.permute(places)
        try:
            # FBGEMM's permutation would read past the values, or drop some.
            if (total := sum(features.length_per_key())) != (count := features.values().numel()):
                raise InvalidValueError(
                    f"the input has {count} values, but its lengths add up to {total}"
                )
            return features.permute(places)
        except Exception as error:
            refuse(self._collection[0], error)

    def _places_in(self, what: str, keys: list[str]) -> list[int]:
        places = {key: place for place, key in enumerate(keys)}
        for feature in self._features:
            if feature not in places:
                error = InvalidValueError(f"{what} has no {feature!r}, only {keys}")
                refuse(self._collection[0], error)
        return [places[feature] for feature in self._features]

    def _look_up_unequal(
        self,
        features: KeyedJaggedTensor,
        weights: torch.Tensor | None,
        inverse: tuple[list[str], torch.Tensor] | None,
    ) -> torch.Tensor:
        (tables,), counts = self._collection, features.stride_per_key()
        if inverse is None and len(set(counts)) > 1:
            refuse(tables, InvalidValueError(f"features of {counts} bags need inverse_indices"))
        places = None if inverse is None else self._places_in("inverse_indices", inverse[0])
        offsets, ends, inputs, first = features.offsets(), features.offset_per_key(), {}, 0
        for n, count in enumerate(counts):
            span, its_offsets = slice(ends[n], ends[n + 1]), offsets[first : first + count + 1]
            its_weights = None if weights is None else weights[span]
            inputs[self._names[n]] = features.values()[span], its_offsets - ends[n], its_weights
            first += count
        pooled = list(tables(inputs).values())
        if inverse is not None and places is not None:
            bags = inverse[1].to(self._device)
            pooled = [rows.index_select(0, bags[n]) for rows, n in zip(pooled, places, strict=True)]
        return torch.cat(pooled, 1)


def _check_configs(configs: list[EmbeddingBagConfig], is_weighted: bool) -> None:
    if not configs or not all(isinstance(config, EmbeddingBagConfig) for config in configs):
        raise InvalidTypeError("tables must be a list of TorchRec's EmbeddingBagConfig")
    for name, count in Counter(config.name for config in configs).items():
        if not name or "." in name:
            raise InvalidValueError(f"a table's name must be text without a dot, not {name!r}")
        if count > 1:
            raise InvalidValueError(f"{count} tables have the name {name!r}")
    for config in configs:
        if config.pooling.name not in ({"SUM"} if is_weighted else _MODES):
            raise InvalidValueError(
                f"table {config.name!r} pools by {config.pooling.name}; it must be SUM, or without "
                "is_weighted also MEAN"
            )


def _torchrecs_attributes(module: EmbeddingBagCollection, new: Replacements) -> dict[str, Any]:
    """Those that TorchRec's own module has beyond any module's. It calls the same bags."""
    configs = copy.deepcopy(module.embedding_bag_configs())
    theirs = embedding_modules.EmbeddingBagCollection(
        configs, module.is_weighted(), torch.device("meta")
    )
    common = vars(torch.nn.Module())
    own = {name: value for name, value in vars(theirs).items() if name not in common}
    return own | {"_device": torch.device("cpu")}


PLAIN_FORMS[EmbeddingBagCollection] = PlainForm(
    embedding_modules.EmbeddingBagCollection, _torchrecs_attributes
)
