"""TorchRec's `EmbeddingBagCollection` over wholestore's tables."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torchrec.modules.embedding_configs import EmbeddingBagConfig, data_type_to_dtype
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from wholestore.comm.communicator import Communicator, job_of, live_communicator
from wholestore.embedding.bag import EmbeddingBag
from wholestore.embedding.bags import Bags
from wholestore.embedding.module import outside_graphs, use_of
from wholestore.embedding.pooling import look_up_together, request_bags
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.tensor.create import create_tensor

__all__ = ["EmbeddingBagCollection"]

_OPERATION = "EmbeddingBagCollection"
_MODES = {"SUM": "sum", "MEAN": "mean"}


class EmbeddingBagCollection(torch.nn.Module):
    """TorchRec's collection, with its results and its state dict's keys, over sharded tables.

    Collective. An optimizer from `wholestore.optim` trains the rows, and the model needs no other
    sharding.

    Args:
        tables: TorchRec's configs. Rows start as each one's `init_fn` makes them.
        is_weighted: Whether the input has a weight for each id.
        comm: By default the live communicator.
        memory_type: As for `create_tensor`.
        memory_location: As for `create_tensor`.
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
        *,
        comm: Communicator | None = None,
        memory_type: str = "auto",
        memory_location: str = "cpu",
        **table_options: Any,
    ) -> None:
        super().__init__()
        comm = live_communicator(_OPERATION) if comm is None else comm
        with job_of(comm, _OPERATION).vote(_OPERATION):
            self._configs, self._is_weighted = list(tables), bool(is_weighted)
            _check_configs(self._configs, self._is_weighted)
        self.embedding_bags = torch.nn.ModuleDict()
        self._features: list[tuple[str, str, EmbeddingBag]] = []
        for config in self._configs:
            dtype = data_type_to_dtype(config.data_type)
            sizes = config.num_embeddings, config.embedding_dim
            rows = create_tensor(comm, memory_type, memory_location, dtype, sizes, **table_options)
            bag = EmbeddingBag(rows, mode=_MODES[config.pooling.name], include_last_offset=True)
            bag.reset_parameters(init=config.init_fn)
            self.embedding_bags[config.name] = bag
            self._features += [(f, config.name, bag) for f in config.feature_names or [config.name]]
        uses = Counter(feature for feature, _, _ in self._features)
        self._keys = [f"{f}@{table}" if uses[f] > 1 else f for f, table, _ in self._features]

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """The configs that it was made from."""
        return self._configs

    def is_weighted(self) -> bool:
        """Whether the input has a weight for each id."""
        return self._is_weighted

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Each feature's pooled rows, side by side, in float32. Collective if the tables are.

        Args:
            features: The bags. Features that no table names are passed over.

        Raises:
            InvalidValueError: A table's feature is missing.
        """
        return outside_graphs(self._look_up)(features)

    def _look_up(self, features: KeyedJaggedTensor) -> KeyedTensor:
        by_name = functools.cache(features.to_dict)

        def check(feature: str, bag: EmbeddingBag) -> Bags:
            if feature not in by_name():
                raise InvalidValueError(f"the input has no {feature!r}, only {features.keys()}")
            jagged = by_name()[feature]
            weights = jagged.weights() if self._is_weighted else None
            inputs = jagged.values(), jagged.offsets(), weights
            return request_bags(use_of(bag), bag.mode, True, inputs).check()

        requests = [
            request_bags(use_of(bag), bag.mode, True, ())._replace(
                check=functools.partial(check, feature, bag)
            )
            for feature, _, bag in self._features
        ]
        rows = look_up_together(_OPERATION, requests)
        widths = [bag.embedding_dim for _, _, bag in self._features]
        return KeyedTensor(self._keys, widths, torch.cat(rows, 1).float())


def _check_configs(configs: list[EmbeddingBagConfig], is_weighted: bool) -> None:
    if not configs or not all(isinstance(config, EmbeddingBagConfig) for config in configs):
        raise InvalidTypeError("tables must be a list of TorchRec's EmbeddingBagConfig")
    for name, count in Counter(config.name for config in configs).items():
        if count > 1:
            raise InvalidValueError(f"{count} tables have the name {name!r}")
    for config in configs:
        if config.pooling.name not in ({"SUM"} if is_weighted else _MODES):
            raise InvalidValueError(
                f"table {config.name!r} pools by {config.pooling.name}; it must be SUM, or without "
                "is_weighted also MEAN"
            )
