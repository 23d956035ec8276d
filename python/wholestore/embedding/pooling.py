"""Looking up any number of tables, pooled or not, in one exchange and one native call."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from wholestore.bindings.pooling import pool
from wholestore.embedding.bags import Bags, check_bags, single_ids
from wholestore.embedding.keyed import Training, gradient_with, ids_for
from wholestore.embedding.renorm import renormed
from wholestore.embedding.trainable import TRAINABLE_DTYPES, Trainable
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.memory.rows import Rows
from wholestore.store.call_gradient import CallGradient, Trace
from wholestore.store.distinct import Reachable, make_reachable, read_distinct_keys
from wholestore.store.gather import read_rows, read_together
from wholestore.store.keyed.holds import Hold
from wholestore.store.source import Plan
from wholestore.store.table import Table
from wholestore.tensor.arguments import ArrayLike, refuse_tracers
from wholestore.tensor.create import rows_per_chunk


class Use(NamedTuple):
    """How a weight is looked up."""

    trained: Trainable
    padding: int | None
    max_norm: float | None
    norm_type: float
    inserts: bool  # keys, if it takes a gradient

    @property
    def takes_gradient(self) -> bool:
        return self.trained.requires_grad and torch.is_grad_enabled()


class Request(NamedTuple):
    use: Use
    table: Table
    mode: str  # "none" for a row for each id
    check: Callable[[], Bags]  # runs inside the vote, if there is one


def request_rows(use: Use, ids: ArrayLike) -> Request:
    """For a row for each id."""
    table = use.trained.table
    check = functools.partial(single_ids, ids_for(table, ids), table.runtime)
    return Request(use, table, "none", check)


def request_bags(
    use: Use, mode: str, include_last_offset: bool, inputs: tuple[ArrayLike, ...]
) -> Request:
    table = use.trained.table
    inputs = (*(ids_for(table, ids) for ids in inputs[:1]), *inputs[1:])
    check = functools.partial(check_bags, table.runtime, mode, include_last_offset, *inputs)
    return Request(use, table, mode, check)


def check_poolable(name: str, dtype: torch.dtype) -> None:
    if dtype not in TRAINABLE_DTYPES:
        raise InvalidTypeError(f"{name} must hold floats of 16 bits or more, not {dtype}")


def look_up_together(
    operation: str, requests: Sequence[Request], gathers: Sequence[tuple[Table, torch.Tensor]] = ()
) -> list[torch.Tensor]:
    """Collective if any table is. The results take a gradient, as an Embedding's do.

    The plain rows of `gathers` share the exchange, and follow the results.
    """
    lookups: dict[int, _Lookup] = {}
    rows: dict[int, torch.Tensor] = {}
    trainings = {
        place: Training.of(table, bool(use.trained.owners), use.inserts, use.padding)
        for place, (use, table, _, _) in enumerate(requests)
        if table.keyed and use.takes_gradient
    }

    def read(place: int, plan: Plan | None) -> None:
        if place >= len(requests):
            rows[place] = read_rows(*gathers[place - len(requests)], plan)
            return
        refuse_tracers()
        request = requests[place]
        bags = request.check()
        if request.table.keyed:
            lookups[place] = _KeyedLookup(request, bags, trainings.get(place), plan)
        else:
            lookups[place] = _Lookup(request, bags, make_reachable(request.table, bags.ids, plan))

    for place, (use, table, _, check) in enumerate(requests):
        if use.max_norm is not None:  # a lookup then writes, in a call of its own
            with table.job.section(operation):
                with table.job.vote(operation):
                    ids = check().ids
                    if table.frozen:
                        raise InvalidValueError(
                            f"the table {table.why_frozen}, so max_norm cannot shrink the rows "
                            "that it pools; use a clone(), or leave max_norm out"
                        )
                if place in trainings:  # so that new keys have the rows to shrink
                    trainings[place].gather(ids, None)
                renormed(use.trained.front, ids, use.max_norm, use.norm_type)
    tables = [request.table for request in requests] + [table for table, _ in gathers]
    read_together(
        operation, tables, read, {t.table for t in trainings.values() if t.involves_owners}
    )
    for place, training in trainings.items():
        if (hold := lookups[place].hold) is not None:
            training.note_zeros(lookups[place].ids_for_step()[0], hold)
    with Explaining(operation):
        for runtime in {request.table.runtime for request in requests}:
            pool(runtime.backend, [each for each in lookups.values() if each.runtime is runtime])
    return [rows[n] if n in rows else lookups[n].result() for n in range(len(tables))]


class _Lookup:
    """Its attributes are those of PooledLookup in pooling.hpp."""

    hold: Hold | None = None

    def __init__(self, request: Request, bags: Bags, reachable: Reachable) -> None:
        use, table, self.mode, _ = request
        self.runtime, self._record, self._of = table.runtime, use.trained.record, table
        self._given, self._dtype = bags, use.trained.lookup_dtype
        self.rows, self.slots, self.codec = reachable
        self.table, self.id_bound = self.rows.view, table.count
        self.ids, self.offsets = bags.ids, bags.offsets
        self.bags, self.bag_size = math.prod(bags.shape), bags.size
        self.padding = -1 if use.padding is None else use.padding
        empty = self.runtime.empty
        self.out = empty((*bags.shape, *table.row.shape), table.row.dtype)
        self.weights = None
        if bags.weights is not None:  # a copy, since the step reads them
            sums = torch.promote_types(table.row.dtype, torch.float32)
            self.weights = self.runtime.upload(bags.weights.detach(), sums).view(-1).clone()

        self.trains = use.takes_gradient
        weighs = torch.is_grad_enabled() and bags.weights is not None and bags.weights.requires_grad
        tracked = self.trains or weighs
        pools = tracked and self.mode != "none"
        self.trained_ids = empty(self.ids.shape, torch.int64) if tracked else None
        self.bag_of = empty(self.ids.shape, torch.int32) if pools else None
        self.sizes = empty((self.bags,), torch.int32) if pools else None
        self.winners = empty(self.out.shape, torch.int32) if pools and self.mode == "max" else None

    def result(self) -> torch.Tensor:
        out = self.out if self._dtype is None else self.out.to(self._dtype)
        if self.trained_ids is None:
            return out
        weights = self._given.weights
        # Autograd keeps this object, which must not keep the result or needless rows.
        del self.out, self.table, self._given, self.ids, self.offsets
        if weights is None or not weights.requires_grad:
            del self.rows, self.slots
        return self._record.track(out, self, weights)

    def ids_for_step(self) -> tuple[torch.Tensor, bool]:
        """And whether some may stand for padding."""
        assert self.trained_ids is not None
        return self.trained_ids, self.padding >= 0

    def gradient(self, of_results: torch.Tensor) -> CallGradient:
        trace = Trace.of_rows(self._of, *self.ids_for_step())._replace(
            cell_of=self.bag_of,
            factors=None if self.weights is None else self.weights.float(),
            winners=None if self.winners is None else self.winners.view(-1),
            sizes=self.sizes,
            divides=self.mode == "mean",
        )
        return gradient_with(trace, of_results, self.hold)

    def gradient_of_weights(self, gradient: torch.Tensor) -> torch.Tensor:
        """Each row times its bag's gradient, a bounded number at a time."""
        ids, bag_of, weights = self.trained_ids, self.bag_of, self.weights
        assert ids is not None and bag_of is not None and weights is not None  # noqa: PT018
        places = (ids if self.slots is None else self.slots).clamp(min=0)
        row = self.rows.row if self.codec is None else self.codec.decoded
        result, step = torch.empty_like(weights), rows_per_chunk(row.size)
        for span in (slice(first, first + step) for first in range(0, len(ids), step)):
            rows = self.runtime.empty((len(places[span]), *row.shape), weights.dtype)
            if self.codec is None:
                self.rows.gather(places[span], rows)
            else:
                self.codec.decode(self.rows, places[span], rows)
            result[span] = rows.mul_(gradient[bag_of[span]]).view(len(rows), -1).sum(1)
        return result.masked_fill_(ids < 0, 0)


class _KeyedLookup(_Lookup):
    """Pools from a buffer of the distinct keys' rows, with their places in it as the ids."""

    def __init__(
        self, request: Request, bags: Bags, training: Training | None, plan: Plan | None
    ) -> None:
        use, table, keys = request.use, request.table, bags.ids

        def read(distinct: torch.Tensor, buffer: torch.Tensor) -> None:
            if training is None:
                table.source.read(distinct, buffer, 0, plan)
            else:
                self.hold, self._keys = training.read(distinct, buffer, plan), keys.clone()

        buffer, places = read_distinct_keys(table, keys, read)
        reachable = Reachable(Rows.of(table.runtime, buffer), None)
        super().__init__(request, bags._replace(ids=places), reachable)
        self.id_bound, self.padding = len(buffer), -1
        if use.padding is not None:
            self.padding = max(places[keys.long() == use.padding][:1].tolist(), default=-1)

    def ids_for_step(self) -> tuple[torch.Tensor, bool]:
        return self._keys, False
