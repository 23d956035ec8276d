"""The modules of a collection or of a loader, as sets that are prepared once."""

from collections.abc import Sequence
from typing import Any

from wholestore._torch import parameter_dict_of
from wholestore.bindings.snapshot import Snapshot
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.nn.embedding import Embedding, TableModule, use_of
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.lookups.table_set import TableSet, check_poolable
from wholestore.nn.weights.trainable import Trainable

_OPERATION = "EmbeddingCollection"
_MOST_SETS = 32
_SETTINGS = "padding_idx", "max_norm", "norm_type", "training", "mode", "scale_grad_by_freq"

Places = tuple[int, ...] | None


class FeatureModules:
    """Users may change or replace a module between two calls. Noticing runs no Python for each.

    `holder` is the dict in which their owner keeps them, and `names` has each feature's key there.
    """

    def __init__(self, holder: dict[Any, Any], names: Sequence[Any]) -> None:
        self._holder, self._names = holder, tuple(names)
        self._snapshot: Snapshot | None = None
        self._weights: list[Trainable] = []  # of the sets
        self._sets: dict[object, TableSet] = {}
        self._current: dict[Places, TableSet] = {}  # those that the snapshot vouches for

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._holder, self._names)

    def __getitem__(self, place: int) -> TableModule:
        module: TableModule = self._holder[self._names[place]]
        return module

    @property
    def modules(self) -> list[TableModule]:
        """Each feature's."""
        return list(map(self._holder.get, self._names))  # type: ignore[arg-type]

    def prepared(self, places: Places = None) -> TableSet:
        """For the modules at these places, or for all."""
        if self._snapshot is None or not self._snapshot.is_current():
            self._follow()
        if (found := self._current.get(places)) is None:
            found = self._current[places] = self._prepare(places)
        return found

    def _follow(self) -> None:
        self._snapshot, self._current = None, {}
        modules = dict(zip(self._names, self.modules, strict=True))
        for name, module in modules.items():
            if not isinstance(module, TableModule):
                with Explaining(_OPERATION):
                    check_member(name, module)
        weights = [use_of(module).trained for module in self.modules]
        if weights != self._weights:
            self._weights, self._sets = weights, {}
        parameters = list(map(parameter_dict_of, modules.values()))
        entries = [(vars(module), name) for module in modules.values() for name in _SETTINGS]
        entries += [(self._holder, name) for name in modules]
        entries += [(each, "weight") for each in parameters]
        self._snapshot = Snapshot(entries, [(each["weight"], "trained") for each in parameters])

    def _prepare(self, places: Places) -> TableSet:
        modules = self.modules
        chosen = {place: modules[place] for place in places or range(len(modules))}
        with Explaining(_OPERATION):
            for place, module in chosen.items():
                check_member(self._names[place], module)
                if getattr(module, "scale_grad_by_freq", False):
                    raise InvalidValueError(
                        "it has no scale_grad_by_freq; call that module by itself"
                    )
        uses = list(map(use_of, chosen.values()))
        modes = [
            each.mode if isinstance(each, EmbeddingBag) else "none" for each in chosen.values()
        ]
        if (found := self._sets.get(key := (places, *uses, *modes))) is None:
            if len(self._sets) == _MOST_SETS:
                del self._sets[next(iter(self._sets))]
                self._current = {}
            found = self._sets[key] = TableSet(uses, modes)
        return found


def check_member(name: object, module: object) -> None:
    if not isinstance(module, TableModule):
        raise InvalidTypeError(
            f"{name!r} must be a wholestore Embedding or EmbeddingBag, not a "
            f"{type(module).__name__}"
        )
    if getattr(module.forward, "__func__", None) not in (Embedding.forward, EmbeddingBag.forward):
        raise InvalidTypeError(
            f"{name!r} has a forward of its own, which a collection would not call; call that "
            f"{type(module).__name__} by itself"
        )
    check_poolable(repr(name), module.table.dtype)
