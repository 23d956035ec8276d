"""One lookup in a set of tables, from its ids to its results, and back from their gradient."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from wholestore.bindings.pooling import FeatureParts, FeaturePlan, PackedCall
from wholestore.checks import MAX_IDS
from wholestore.errors import InvalidValueError
from wholestore.exchange.keys import KeyBatch
from wholestore.memory.row_format import element_of
from wholestore.memory.rows import NEGATIVE
from wholestore.nn.lookups.bag_arguments import Bags, Given, PackedBags, feature_parts
from wholestore.nn.lookups.readers import Feature, LocatedRows, readers_of
from wholestore.table.call_gradient import CallGradient, Trace
from wholestore.table.codecs import Codec
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.ids.holds import Hold
from wholestore.table.ids.training_stage import TrainingStage
from wholestore.table.table import Table

Gradient = torch.Tensor | Sequence[torch.Tensor | None]  # None for a result that went unused


def common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """That of a result with the rows of several tables. It holds every number of each."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    return torch.float64 if torch.float64 in distinct else torch.float32


class SetPlan:
    """All that the lookups of a set have in common, for as long as its tables keep their parts."""

    def __init__(self, tables: tuple[Table, ...], features: tuple[Feature, ...]) -> None:
        self.tables, self.features, self.runtime = tables, features, tables[0].runtime
        if any(table.runtime.device != self.runtime.device for table in tables):
            raise InvalidValueError("its tables must all give their rows on one device")
        self.readers = readers_of(tables, features)
        self.rows = [tables[feature.table].row for feature in features]
        self.widths = [math.prod(row.shape) for row in self.rows]
        self.unit, self.width = math.gcd(*self.widths) or 1, sum(self.widths)
        self.alike = len(set(self.rows)) == 1
        # Of the result, and of the weights.
        self.dtype = common_dtype(row.dtype for row in self.rows)
        self.precise = common_dtype([self.dtype, torch.float32])
        self.element = element_of(self.dtype)
        self.modes = {feature.mode for feature in features}
        # Whether a gather will do, which writes past the processor's cache, but checks no bound.
        is_lone = self.modes == {"none"} and len(features) == 1
        self.copies = is_lone and tables[0].ids.bound is None and not tables[0].codec.name
        self.trained = (True,) * len(tables)
        self.uploads: list[torch.Tensor] = []
        native: dict[int, Any] = {}
        for number, reader in enumerate(self.readers):
            for place in reader.features:
                index, mode, padding = features[place]
                rows, bound = reader.mapped(tables[index]), tables[index].ids.bound
                native[place] = rows, bound, padding, self.widths[place], index, number, mode
        in_order = [native[place] for place in range(len(features))]
        self.native = FeaturePlan(self.runtime.backend, in_order, self.unit, self._upload)

    def _upload(self, data: bytes) -> torch.Tensor:
        self.uploads.append(self.runtime.constant(data))
        return self.uploads[-1]


class SetLookup:
    """Readers take its ids, and `pool` ends it. If it is `tracked`, autograd then keeps it."""

    hold: list[Hold] | None = None  # which keep its keys from eviction
    trainings: Sequence[TrainingStage] = ()  # which may give keys their rows before it reads them
    weights: torch.Tensor | None = None  # flat, and of the plan's precise dtype
    given_weights: torch.Tensor | None = None  # the caller's, if any of them takes a gradient
    _labels: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None
    _form: tuple[torch.Tensor, torch.Tensor | None, int, int]  # as a PackedCall takes the bags
    _layout: torch.Tensor | None  # its `firsts`, for a dict
    _first_ids: list[int] | None = None  # of each feature, and then their end

    def __init__(self, plan: SetPlan, given: Given, trains: bool) -> None:
        self.plan = plan
        self.routes: dict[object, object] = {}
        if isinstance(given, PackedBags):
            self._take_packed(given, trains)
        elif isinstance(given, FeatureParts):
            self._pack(given)
        elif (count := len(given)) == 1:
            self._take_lone(given[0], trains)
        else:
            self._pack(
                feature_parts(plan.runtime, [None] * count, [None] * count, given.__getitem__)
            )
        self.weighs = self.given_weights is not None
        self.tracked = trains or self.weighs
        if max(self.cells, self._bags) > MAX_IDS:
            raise InvalidValueError(f"{self._bags} bags of these widths are too many for one call")

    def ids_of(self, feature: int) -> tuple[int, torch.Tensor]:
        """Where they begin among the call's, and the ids. For packed ones a GPU is waited for."""
        first, end = self._bounds()[feature : feature + 2]
        return first, self._ids if end - first == len(self._ids) else self._ids[first:end]

    def labels(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The ids as int64 of its own, and the `table_of` and `cell_of` of a Trace."""
        if self._labels is None:
            empty, shape, own = self.plan.runtime.empty, self._ids.shape, self._layout is not None
            ids = self._ids if own else empty(shape, torch.int64)
            self._labels = ids, empty(shape, torch.int32), empty(shape, torch.int32)
            self._call.label(None if own else ids, *self._labels[1:])
        return self._labels

    def keys(self) -> KeyBatch:
        """The ids with their tables' numbers."""
        if len(self.plan.tables) == 1:
            return KeyBatch(self.labels()[0] if self.tracked else self._ids)
        return KeyBatch(*self.labels()[:2])

    def follow(self, plan: SetPlan) -> None:
        """Tables that have grown for its keys lie elsewhere."""
        if plan is not self.plan and any(each.stage for each in plan.readers):
            self._call = PackedCall(plan.native, *self._form, self.weights, self._layout)

    def pool(self, found: Sequence[Callable[[], LocatedRows]]) -> list[torch.Tensor]:
        """The results, from what each reader has found."""
        plan, empty, sizes, winners = self.plan, self.plan.runtime.empty, None, None
        out = empty(self._shape, plan.dtype)
        if self.tracked:
            sizes = empty((self.cells,), torch.int32)
            winners = empty((out.numel(),), torch.int32) if "max" in plan.modes else None
        located = list(map(operator.call, found))
        for number, (buffer, slots, first_slot, summed, table_of) in enumerate(located):
            reader, call = plan.readers[number], self._call
            if plan.copies and slots is not None and self._form[1] is None:
                (buffer or reader.table.shards.mapped).gather(slots, out, NEGATIVE)
                sizes = None if sizes is None else sizes.fill_(1)
                continue
            if summed and self.weights is not None:
                call = PackedCall(plan.native, *self._form, None, self._layout)
            call.pool(
                number,
                self._first_bag(reader.features[0]),
                self._first_bag(reader.features[-1] + 1),
                reader.element,
                None if summed else reader.codec.kind,
                out,
                plan.element,
                sizes,
                winners,
                None if buffer is None else buffer.view,
                slots,
                first_slot,
                table_of,
            )
        results = [out] if self._layout is None else self._split(out)
        if self.tracked:
            self._keep(sizes, winners, located)
        return results

    def gradient(self, given: Gradient) -> CallGradient:
        """From that of the results, strided and detached."""
        trace, holds = self._trace, self.hold
        if not isinstance(given, torch.Tensor) and any(part is None for part in given):
            trace = self._without([place for place, part in enumerate(given) if part is None])
        gradient = CallGradient.of(trace, self._joined(given), holds)
        for hold in holds or ():
            if hold.before_gradient and (lacking := hold.before_gradient()) is not None:
                gradient = gradient.without_ids(lacking)
        return gradient

    def gradient_of_weights(self, given: Gradient) -> torch.Tensor:
        """Each row times its bag's gradient, a bounded number at a time."""
        plan, gradient = self.plan, self._joined(given).reshape(-1)
        result = plan.runtime.empty(self._trace.ids.shape, plan.precise).zero_()
        for reader, located in zip(plan.readers, self._located, strict=True):
            with reader.again(self, located) as now:
                for feature in reader.features:
                    if feature in self._weighted and plan.widths[feature]:
                        self._dot_products(feature, now, reader.codec, gradient, result)
        result.masked_fill_(self.labels()[1] < 0, 0)
        if self._layout is not None:
            bounds = self._bounds()
            result = torch.cat([result[bounds[f] : bounds[f + 1]] for f in self._weighted])
        return result

    def _take_packed(self, given: PackedBags, trains: bool) -> None:
        plan, count = self.plan, len(self.plan.features)
        self._batch, self._bags = given.batch, given.batch * count
        self._shape: tuple[int, ...] = given.batch, plan.width
        self._begin(given.ids, given.offsets, 0, given.weights, trains)

    def _take_lone(self, bags: Bags, trains: bool) -> None:
        self._batch = self._bags = math.prod(bags.shape)
        self._shape = *bags.shape, *self.plan.rows[0].shape
        self._begin(bags.ids, bags.offsets, bags.size, bags.weights, trains)

    def _begin(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None,
        size: int,
        weights: torch.Tensor | None,
        trains: bool,
    ) -> None:
        plan = self.plan
        self._ids, self._layout, self.cells = ids, None, self._batch * plan.width // plan.unit
        if weights is not None:
            self.weights = plan.runtime.upload(weights.detach(), plan.precise).view(-1)
            if trains and self.weights.data_ptr() == weights.data_ptr():
                self.weights = self.weights.clone()  # since the step reads them
            if weights.requires_grad and torch.is_grad_enabled():
                self.given_weights, self._weighted = weights, list(range(len(plan.features)))
        self._form = ids, offsets, self._bags, size
        self._call = PackedCall(plan.native, ids, offsets, self._bags, size, self.weights, None)

    def _pack(self, parts: FeatureParts) -> None:
        plan, empty = self.plan, self.plan.runtime.empty
        self._counts, self._shapes = parts.counts, parts.shapes
        self._first_bags, self._first_ids = parts.first_bags, parts.first_ids
        self._bags, count = self._first_bags[-1], self._first_ids[-1]
        if count > MAX_IDS:
            raise InvalidValueError(f"a call takes at most {MAX_IDS} ids, not {count}; split it")
        self._stacks_rows = plan.alike and not self._shapes
        if self._stacks_rows:
            self._shape = self._bags, *plan.rows[0].shape
        else:
            self._shape = (sum(map(operator.mul, self._counts, plan.widths)),)
        self.cells = math.prod(self._shape) // plan.unit
        self._ids, starts = empty((count,), torch.int64), empty((self._bags,), torch.int64)
        self._layout = empty((2 * len(self._counts),), torch.int64)
        if weights := parts.weights:
            self.weights, weights = empty((count,), plan.precise), self._weights_of(weights)
        plan.native.pack(parts, weights, self._ids, starts, self.weights, self._layout)
        self._form = self._ids, starts, self._bags, 0
        self._call = PackedCall(plan.native, *self._form, self.weights, self._layout)

    def _weights_of(self, given: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        runtime, dtype = self.plan.runtime, self.plan.precise
        taking = {feature: weights for feature, weights in given.items() if weights.requires_grad}
        if taking and torch.is_grad_enabled():
            flat = [weights.to(runtime.device, dtype).reshape(-1) for weights in taking.values()]
            self.given_weights, self._weighted = torch.cat(flat), list(taking)
        return {feature: runtime.upload(each.detach(), dtype) for feature, each in given.items()}

    def _elements(self) -> list[int]:
        """Of each result."""
        if self._layout is None:
            return [self.cells * self.plan.unit]
        return list(map(operator.mul, self._counts, self.plan.widths))

    def _first_bag(self, feature: int) -> int:
        return feature * self._batch if self._layout is None else self._first_bags[feature]

    def _bounds(self) -> list[int]:
        if self._first_ids is None:
            ids, offsets, bags, _ = self._form
            count, inner = len(self.plan.features), list[int]()
            if count > 1 and offsets is not None:
                batch = self._batch
                inner = offsets[batch:bags:batch].tolist() if batch else [0] * (count - 1)
            if (bounds := [0, *inner, len(ids)]) != sorted(bounds):
                raise InvalidValueError("offsets must start at 0, never fall, and end with the ids")
            self._first_ids = bounds
        return self._first_ids

    def _split(self, out: torch.Tensor) -> list[torch.Tensor]:
        """Into tensors that autograd does not take for views, so that each may change in place."""
        if self._stacks_rows:
            return list(out.unsafe_split_with_sizes(self._counts))
        pieces, shapes = out.unsafe_split_with_sizes(self._elements()), self._shapes
        return [
            piece.view((*shapes.get(n, (self._counts[n],)), *row.shape)).to(row.dtype).detach()
            for n, (piece, row) in enumerate(zip(pieces, self.plan.rows, strict=True))
        ]

    def _keep(
        self, sizes: torch.Tensor | None, winners: torch.Tensor | None, located: list[LocatedRows]
    ) -> None:
        """Only what the gradient needs, and nothing that the caller may change."""
        plan, (ids, table_of, cell_of) = self.plan, self.labels()
        factors = None if self.weights is None else self.weights.float()
        self._trace = Trace(
            *(plan.tables, plan.trained, ids, plan.unit, table_of, cell_of, factors, winners),
            *(sizes, "mean" in plan.modes, False, self.routes),
        )
        if self.weighs:
            self._located = located
            self._bounds()
        del self._call, self._form, self._ids

    def _joined(self, given: Gradient) -> torch.Tensor:
        """Laid out as the one tensor that was pooled into."""
        if isinstance(given, torch.Tensor):
            return given
        parts = [part for part in given if part is not None]
        if len(given) == len(parts) and (len(parts) == 1 or self._stacks_rows):
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        zeros = self.plan.runtime.empty((1,), self.plan.dtype).zero_()
        pairs = zip(given, self._elements(), strict=True)
        return torch.cat(
            [zeros.expand(n) if part is None else part.reshape(-1) for part, n in pairs]
        )

    def _without(self, unused: list[int]) -> Trace:
        """As in torch, a row whose result went unused has no gradient, not one of zeros."""
        trace, features = self._trace, self.plan.features
        used = {features[place].table for place in set(range(len(features))).difference(unused)}
        trained = tuple(number in used for number in range(len(trace.tables)))
        table_of = self.labels()[1]
        if shared := [place for place in unused if trained[features[place].table]]:
            table_of, bounds = table_of.clone(), self._bounds()
            for place in shared:
                table_of[bounds[place] : bounds[place + 1]] = ~features[place].table
        return trace._replace(trained=trained, table_of=table_of, routes={})

    def _dot_products(
        self,
        feature: int,
        found: LocatedRows,
        codec: Codec,
        gradient: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        plan, (ids, _, cell_of) = self.plan, self.labels()
        table, width = plan.tables[plan.features[feature].table], plan.widths[feature]
        first, end = self._bounds()[feature : feature + 2]
        rows, step = found.buffer or table.shards.mapped, rows_per_chunk(table.row.size)
        for start in range(first, end, step):
            span, shift = slice(start, min(start + step, end)), found.first_slot
            slots = ids[span]
            if found.slots is not None:
                slots = found.slots[span.start - shift : span.stop - shift]
            numbers = plan.runtime.empty((len(slots), *table.row.shape), plan.precise)
            codec.decode(rows, slots, numbers, NEGATIVE)
            of_bags = gradient.unfold(0, width, plan.unit)[cell_of[span]]
            out[span] = numbers.view(-1, width).mul_(of_bags).sum(1)
