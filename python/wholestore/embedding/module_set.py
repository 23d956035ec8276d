"""The modules of a collection or of a loader, as sets that are prepared once."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from wholestore._torch import parameters_of
from wholestore.embedding.bag import EmbeddingBag
from wholestore.embedding.module import TableModule, use_of
from wholestore.embedding.pooling import WeightSet
from wholestore.errors import InvalidValueError

_MOST_SETS = 32

_weight, _trained = operator.itemgetter("weight"), operator.attrgetter("trained")
_settings = operator.itemgetter("padding_idx", "max_norm", "norm_type", "training")
_mode = operator.itemgetter("mode")


class ModuleSet:
    """Users may change a module between two calls, and noticing that runs no Python for each."""

    def __init__(self, modules: Sequence[TableModule]) -> None:
        self.modules = tuple(modules)
        self._weights: list[Any] | None = None
        self._sets: dict[object, WeightSet] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.modules,)

    def prepared(self, places: tuple[int, ...] | None = None) -> WeightSet:
        """For the modules at these places, or for all."""
        if self._weights is None:
            self._parameters = list(map(parameters_of, self.modules))
            self._attributes = list(map(vars, self.modules))
            self._of_bags = list(itertools.compress(self._attributes, map(is_bag, self.modules)))
        try:
            weights = list(map(_trained, map(_weight, self._parameters)))
        except (AttributeError, KeyError):
            weights = [use_of(module).trained for module in self.modules]  # which says what it is
        if weights != self._weights:
            self._weights, self._sets = weights, {}
        key = places, *map(_settings, self._attributes), *map(_mode, self._of_bags)
        if (found := self._sets.get(key)) is None:
            if len(self._sets) == _MOST_SETS:
                del self._sets[next(iter(self._sets))]
            chosen = self.modules if places is None else [self.modules[n] for n in places]
            if any(getattr(module, "scale_grad_by_freq", False) for module in chosen):
                raise InvalidValueError(
                    "EmbeddingCollection: it has no scale_grad_by_freq; call that module by itself"
                )
            modes = [
                module.mode if isinstance(module, EmbeddingBag) else "none" for module in chosen
            ]
            found = self._sets[key] = WeightSet(list(map(use_of, chosen)), modes)
        return found


def is_bag(module: TableModule) -> bool:
    return isinstance(module, EmbeddingBag)
