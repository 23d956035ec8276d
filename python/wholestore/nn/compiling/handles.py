"""A compiled graph takes only tensors, so it finds a table or a collection by the number in one."""

import itertools
import operator
import weakref
from typing import Any, NamedTuple

import torch

from wholestore import _torch
from wholestore.errors import InvalidTypeError

_held: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def handle_for(thing: object) -> torch.Tensor:
    """On the host, so that reading it never waits for a GPU. It does not keep the thing alive."""
    _held[number := next(_numbers)] = thing
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def held_by(handle: torch.Tensor) -> Any:
    return _held[int(handle)]


def refuse_export() -> None:
    """A handle means nothing in another process."""
    if torch.compiler.is_exporting():
        raise InvalidTypeError(
            "torch.export cannot record a lookup in a table; export ws.unshard(model) instead"
        )


_weight, _trained = operator.itemgetter("weight"), operator.attrgetter("trained")
_last_offset = operator.methodcaller("get", "include_last_offset")


class FeatureFacts(NamedTuple):
    """What a graph takes for granted of each feature."""

    trains: tuple[bool, ...]
    lookup_dtypes: tuple[torch.dtype | None, ...]
    rows: tuple[Any, ...]
    last_offsets: tuple[bool | None, ...]  # None for one that does not pool
    device: torch.device


class CollectionStandIn(torch.Tensor):
    """One leaf for all of a collection's weights, which never gets a gradient.

    The compiler checks each of a graph's tensors in each call, and so would run Python for each
    table. A traced one has no collection, and `features` instead.
    """

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    handle: torch.Tensor
    collection: "weakref.ref[Any]"
    _features: FeatureFacts | None = None

    @classmethod
    def of(cls, collection: torch.nn.Module) -> "CollectionStandIn":
        with torch.inference_mode(False):
            made: CollectionStandIn = cls._with(handle_for(collection), None).requires_grad_()
        made.collection = weakref.ref(collection)
        _live[id(made)] = made
        return made

    @classmethod
    def _with(cls, handle: torch.Tensor, features: FeatureFacts | None) -> Any:
        made = _torch.wrapper_tensor(cls, (0,), torch.float32, handle.device)
        vars(made).update(handle=handle, _features=features)
        return made

    def weights(self) -> list[Any]:
        """What stands behind each feature's weight."""
        modules = self.collection().feature_modules  # type: ignore[union-attr]
        try:
            return list(map(_trained, map(_weight, map(_torch.parameter_dict_of, modules.modules))))
        except (AttributeError, KeyError):
            modules.prepared()  # which says what is wrong
            raise

    def features(self) -> FeatureFacts:
        if self._features is not None:
            return self._features
        weights, modules = self.weights(), self.collection().feature_modules.modules  # type: ignore[union-attr]
        trains, dtypes, rows = zip(*map(_describe, weights), strict=True)
        last_offsets = tuple(map(_last_offset, map(vars, modules)))
        return FeatureFacts(trains, dtypes, rows, last_offsets, weights[0].table.runtime.device)

    def __tensor_flatten__(self) -> tuple[list[str], FeatureFacts]:
        refuse_export()
        return ["handle"], self.features()

    @staticmethod
    def __tensor_unflatten__(
        inner: Any, features: FeatureFacts, shape: object, stride: object
    ) -> Any:
        return CollectionStandIn._with(inner["handle"], features)

    def _stable_hash_for_caching(self) -> str:
        return str(self.features())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _torch.operator_name(func) not in ("detach", "alias", "view", "clone"):
            return NotImplemented
        return cls._with(args[0].handle, args[0].features())

    def __deepcopy__(self, memo: dict[int, Any]) -> "CollectionStandIn":
        return self.of(memo[id(self.collection())])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.of, (self.collection(),)

    def __repr__(self) -> str:  # type: ignore[override]
        return "a collection's tables"


_describe = operator.attrgetter("requires_grad", "lookup_dtype", "table.row")
_live: "weakref.WeakValueDictionary[int, CollectionStandIn]" = weakref.WeakValueDictionary()


def stand_ins_for(trained: set[Any]) -> list[CollectionStandIn]:
    """Those of the collections that look up any of these."""
    alive = [each for each in _live.values() if each.collection() is not None]
    return [each for each in alive if not trained.isdisjoint(each.weights())]
