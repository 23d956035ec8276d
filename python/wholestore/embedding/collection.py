"""Many features' tables as one module."""

from collections.abc import Mapping
from typing import Any

import torch

from wholestore.embedding.bag import EmbeddingBag
from wholestore.embedding.module import TableModule, outside_graphs, use_of
from wholestore.embedding.pooling import (
    Request,
    check_poolable,
    look_up_together,
    request_bags,
    request_rows,
)
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.tensor.whole_tensor import table_of
from wholestore.tracing import traced

_OPERATION = "EmbeddingCollection"


class EmbeddingCollection(torch.nn.Module):
    """Looks up several features in one exchange and one native call.

    Args:
        embeddings: Each feature's `Embedding` or `EmbeddingBag`, of floats and of any width.
            Features may share one, which a state dict then has under the first of their names.

    Raises:
        InvalidTypeError: A value is no such module.

    Example:
        >>> items = ws.from_tensor(comm, torch.eye(3))
        >>> tables = ws.EmbeddingCollection({"basket": ws.EmbeddingBag(items, mode="max")})
        >>> tables({"basket": ([0, 2], [0])})["basket"].tolist()
        [[1.0, 0.0, 1.0]]
    """

    def __init__(self, embeddings: Mapping[str, TableModule]) -> None:
        super().__init__()
        with Explaining(_OPERATION):
            if not isinstance(embeddings, Mapping) or not embeddings:
                raise InvalidTypeError("it takes a dict such as {'user': embedding}")
            self._by_feature = dict(embeddings)
            for name, embedding in self._by_feature.items():
                _check_feature(name, embedding)
                # `add_module` would refuse names such as "type" and "training".
                if all(embedding is not known for known in self.children()):
                    self._modules[name] = embedding

    def __getitem__(self, feature: str) -> TableModule:
        return self._by_feature[feature]

    def forward(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each given feature's rows. It raises what the modules do.

        Collective if a table is, with the same features on all ranks.

        Args:
            features: What each one's module takes: ids, or for bags also a tuple of the input,
                the offsets and perhaps the weights.
        """
        return outside_graphs(self._look_up)(features)

    @traced("collection")
    def _look_up(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        known = self._by_feature
        if not isinstance(features, Mapping) or features.keys() - known.keys():
            self._refuse(features)
        # In the collection's order, so that the ranks' dicts may differ in theirs.
        given = {name: features[name] for name in known if name in features}
        requests = [_request(known[name], inputs) for name, inputs in given.items()]
        rows = dict(zip(given, look_up_together(_OPERATION, requests), strict=True))
        for request, inputs in zip(requests, given.values(), strict=True):
            request.table.runtime.hand_back(*inputs if isinstance(inputs, tuple) else [inputs])
        return {name: rows[name] for name in features}

    def _refuse(self, features: Any) -> None:
        tables = [table_of(each.weight, "weight") for each in self._by_feature.values()]
        first = next((table for table in tables if table.exchanges), tables[0])
        with first.job.vote_if(_OPERATION, first.exchanges):
            if not isinstance(features, Mapping):
                raise InvalidTypeError(
                    f"it takes a dict of features, not {type(features).__name__}"
                )
            unknown = next(name for name in features if name not in self._by_feature)
            raise InvalidValueError(f"it has no feature {unknown!r}, only {list(self._by_feature)}")


def _check_feature(name: object, embedding: object) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise InvalidValueError(f"a feature's name must be text without a dot, not {name!r}")
    if not isinstance(embedding, TableModule):
        raise InvalidTypeError(
            f"{name!r} must be a wholestore Embedding or EmbeddingBag, not a "
            f"{type(embedding).__name__}"
        )
    check_poolable(repr(name), embedding.table.dtype)


def _request(module: TableModule, inputs: Any) -> Request:
    if isinstance(module, EmbeddingBag):
        given = inputs if isinstance(inputs, tuple) else (inputs,)
        return request_bags(use_of(module), module.mode, module.include_last_offset, given)
    if module.scale_grad_by_freq:
        raise InvalidValueError(f"{_OPERATION}: it has no scale_grad_by_freq; call that module")
    return request_rows(use_of(module), inputs)
