"""One tensor that stands for all of a collection's weights in a compiled graph.

The compiler checks each of a graph's tensors in each call, and so would run Python for each table.
"""

import operator
import weakref
from typing import Any, NamedTuple

import torch

from wholestore import _torch
from wholestore.nn.compiling.handles import handle_for, refuse_export

_weight, _trained = operator.itemgetter("weight"), operator.attrgetter("trained")
_last_offset = operator.methodcaller("get", "include_last_offset")


class Features(NamedTuple):
    """What a graph takes for granted of each feature."""

    trains: tuple[bool, ...]
    lookup_dtypes: tuple[torch.dtype | None, ...]
    rows: tuple[Any, ...]
    last_offsets: tuple[bool | None, ...]  # None for one that does not pool
    device: torch.device


class SetStandIn(torch.Tensor):
    """A leaf that never gets a gradient. A traced one has no collection, and `features` instead."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    handle: torch.Tensor
    collection: "weakref.ref[Any]"
    _features: Features | None = None

    @classmethod
    def of(cls, collection: torch.nn.Module) -> "SetStandIn":
        with torch.inference_mode(False):
            made: SetStandIn = cls._with(handle_for(collection), None).requires_grad_()
        made.collection = weakref.ref(collection)
        _live[id(made)] = made
        return made

    @classmethod
    def _with(cls, handle: torch.Tensor, features: Features | None) -> Any:
        made = _torch.wrapper_tensor(cls, (0,), torch.float32, handle.device)
        vars(made).update(handle=handle, _features=features)
        return made

    def weights(self) -> list[Any]:
        """What stands behind each feature's weight."""
        modules = self.collection().module_set  # type: ignore[union-attr]
        try:
            return list(map(_trained, map(_weight, map(_torch.parameters_of, modules.modules))))
        except (AttributeError, KeyError):
            modules.prepared()  # which says what is wrong
            raise

    def features(self) -> Features:
        if self._features is not None:
            return self._features
        weights, modules = self.weights(), self.collection().module_set.modules  # type: ignore[union-attr]
        trains, dtypes, rows = zip(*map(_describe, weights), strict=True)
        last_offsets = tuple(map(_last_offset, map(vars, modules)))
        return Features(trains, dtypes, rows, last_offsets, weights[0].table.runtime.device)

    def __tensor_flatten__(self) -> tuple[list[str], Features]:
        refuse_export()
        return ["handle"], self.features()

    @staticmethod
    def __tensor_unflatten__(inner: Any, features: Features, shape: object, stride: object) -> Any:
        return SetStandIn._with(inner["handle"], features)

    def _stable_hash_for_caching(self) -> str:
        return str(self.features())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _torch.operator_name(func) not in ("detach", "alias", "view", "clone"):
            return NotImplemented
        return cls._with(args[0].handle, args[0].features())

    def __deepcopy__(self, memo: dict[int, Any]) -> "SetStandIn":
        return self.of(memo[id(self.collection())])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.of, (self.collection(),)

    def __repr__(self) -> str:  # type: ignore[override]
        return "a collection's tables"


_describe = operator.attrgetter("requires_grad", "lookup_dtype", "table.row")
_live: "weakref.WeakValueDictionary[int, SetStandIn]" = weakref.WeakValueDictionary()


def stand_ins_for(trained: set[Any]) -> list[SetStandIn]:
    """Those of the collections that look up any of these."""
    alive = [each for each in _live.values() if each.collection() is not None]
    return [each for each in alive if not trained.isdisjoint(each.weights())]
