"""The gradient of one lookup in a set of tables, from `backward` until the step.

Nothing here communicates. Only `part` and `by_id` wait for a GPU, and only tools ask for those.
"""

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch

from wholestore._torch import version_of
from wholestore.errors import InvalidValueError
from wholestore.exchange.push import EVERY_ID_WINS
from wholestore.table.table import Table

Factor = float | torch.Tensor  # a tensor while it lies on a GPU, so that nothing waits for it

_SMALL_ELEMENTS = 2**12  # larger gradients are not worth a copy

# The tables whose `backward` a CUDA graph has captured, and not yet their step.
captured_without_step: weakref.WeakSet[Table] = weakref.WeakSet()


def refuse_captured_tools(table: Table) -> None:
    """Before the host waits for the GPU, which would spoil the capture with an obscure error."""
    if table.runtime.capturing():
        raise InvalidValueError(
            "a CUDA graph cannot capture clipping, measuring or reading a table's gradient, since "
            "the host must count its rows; clip the gradient of the lookup's result, in a hook"
        )


class Trace(NamedTuple):
    """What a lookup keeps for its gradient. The tensors are its own, flat, and on the device.

    The result's elements come in cells of `unit`, and an id's row begins at its cell. Without
    `cell_of` each id has a cell. Without `table_of` there is one table, and padding is negative.
    """

    tables: tuple[Table, ...]
    trained: tuple[bool, ...]  # for each table
    ids: torch.Tensor
    unit: int
    table_of: torch.Tensor | None = None  # int32; a place in `tables`, or for padding ~place
    cell_of: torch.Tensor | None = None  # int32
    factors: torch.Tensor | None = None  # a float for each id
    winners: torch.Tensor | None = None  # int32; for each element of a maximum, its id's position
    sizes: torch.Tensor | None = None  # int32, by cell: 0 for an empty bag, a mean's size, or 1
    divides: bool = False  # whether any feature is a mean
    padded: bool = False  # whether an id of a lookup without `sizes` may be padding
    routes: Mapping[Any, Any] = MappingProxyType({})  # by stack, which a step need not make again

    @classmethod
    def of_rows(cls, table: Table, ids: torch.Tensor, padded: bool = False) -> Self:
        """For a row of the table for each id."""
        return cls((table,), (True,), ids, math.prod(table.row.shape), padded=padded)


@dataclass(slots=True)
class CallGradient:
    """An id's gradient is its row in `rows`, times its own factor and `factor`."""

    trace: Trace
    rows: torch.Tensor  # laid out as the result
    hold: object = None  # whatever keeps its keys from eviction
    factor: float = 1.0
    version: int | None = None  # of `rows`, while others may change them
    captured: bool = False  # by a CUDA graph, so that its tensors are those of the latest replay

    @classmethod
    def of(cls, trace: Trace, gradient: torch.Tensor, hold: object = None) -> Self:
        """From the result's gradient, strided and detached, which is copied only for a mean."""
        if captured := trace.tables[0].runtime.capturing():
            captured_without_step.update(compress(trace.tables, trace.trained))
        if trace.divides and trace.sizes is not None:
            by_cell = gradient.reshape(len(trace.sizes), trace.unit).float()
            return cls(trace, by_cell / trace.sizes.clamp(min=1)[:, None], hold, captured=captured)
        return cls(trace, gradient, hold, 1.0, version_of(gradient), captured)

    @property
    def tables(self) -> list[Table]:
        """Those that it trains."""
        pairs = zip(self.trace.tables, self.trace.trained, strict=True)
        return [table for table, trained in pairs if trained]

    @property
    def nbytes(self) -> int:
        kept = (self.rows, *self.trace)
        return sum(tensor.nbytes for tensor in kept if isinstance(tensor, torch.Tensor))

    def check_unchanged(self) -> None:
        if self.version is not None and version_of(self.rows) != self.version:
            raise InvalidValueError(
                "a tensor that was passed to backward() has been changed in place, and the "
                "embedding's rows still need it; pass a clone, or change it after step()"
            )

    def times(self, factor: Factor) -> "CallGradient":
        if not isinstance(factor, torch.Tensor):
            return replace(self, factor=self.factor * factor)
        rows = self.rows.to(torch.float32) * factor.to(self.rows.device)
        return replace(self, rows=rows, version=None)

    def only(self, wanted: Iterable[bool]) -> "CallGradient | None":
        """The gradient of the wanted ones among its tables, if there is any. It copies nothing."""
        trained = tuple(map(bool.__and__, wanted, self.trace.trained))
        if not any(trained):
            return None
        if trained == self.trace.trained:
            return self
        return replace(self, trace=self.trace._replace(trained=trained, routes={}))

    def without_ids(self, lacking: torch.Tensor) -> "CallGradient":
        """Gives a gradient of zeros to the ids where `lacking` is true."""
        trace = self.trace
        if trace.cell_of is None:
            rows = self.rows.reshape(len(lacking), trace.unit).masked_fill(lacking[:, None], 0)
            return replace(self, rows=rows, version=None)
        factors = trace.factors
        factors = torch.ones_like(lacking, dtype=torch.float32) if factors is None else factors
        return replace(self, trace=trace._replace(factors=factors.masked_fill(lacking, 0)))

    def part(self, place: int) -> "CallGradient | None":
        """The gradient of one of its tables, as that of a set of one, with a row for each bag."""
        trace, table = self.trace, self.trace.tables[place]
        if not trace.trained[place]:
            return None
        if trace.table_of is None:
            return self
        refuse_captured_tools(table)
        positions = (trace.table_of == place).nonzero().view(-1)
        cells = positions if trace.cell_of is None else trace.cell_of[positions].long()
        cells, cell_of = cells.unique_consecutive(return_inverse=True)
        part = Trace.of_rows(table, trace.ids[positions])._replace(cell_of=cell_of.int())

        def rows_in(elements: torch.Tensor) -> torch.Tensor:
            if not len(cells) or not part.unit:
                return elements.new_empty((len(cells), part.unit))
            return elements.reshape(-1).unfold(0, part.unit, trace.unit)[cells]

        if trace.factors is not None:
            part = part._replace(factors=trace.factors[positions])
        if trace.winners is not None:
            winners = rows_in(trace.winners)
            moved = torch.searchsorted(positions, winners.long().contiguous()).int()
            part = part._replace(winners=torch.where(winners < 0, winners, moved).view(-1))
        return CallGradient(part, rows_in(self.rows), self.hold, self.factor, None, self.captured)

    def by_id(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Of a `part`: its ids without padding, and a flat float32 row for each, fully scaled."""
        trace = self.trace
        refuse_captured_tools(trace.tables[0])
        positions = (trace.ids.long() >= trace.tables[0].lowest_id).nonzero()[:, 0]
        cells = positions if trace.cell_of is None else trace.cell_of[positions]
        if not self.rows.numel():
            return trace.ids[positions].long(), self.rows.new_empty(len(cells), trace.unit).float()
        rows = self.rows.reshape(-1, trace.unit)[cells].float() * self.factor
        if trace.winners is not None:
            winners = trace.winners.view(-1, trace.unit)[cells]
            rows.masked_fill_((winners != positions[:, None]) & (winners != EVERY_ID_WINS), 0)
        if trace.factors is not None:
            rows *= trace.factors[positions, None]
        return trace.ids[positions].long(), rows

    def overflow(self) -> torch.Tensor:
        """0, or NaN if a gradient is not finite. Those of padding and of empty bags may be."""
        trace, rows = self.trace, self.rows
        if rows.numel() and (trace.sizes is not None or trace.padded):
            unused = trace.ids < 0 if trace.sizes is None else trace.sizes == 0
            rows = rows.reshape(len(unused), -1).sum(1, dtype=torch.float32).masked_fill_(unused, 0)
        total = rows.sum(dtype=torch.float32)
        if trace.factors is not None:
            total += trace.factors.sum()
        return total.mul_(0 * self.factor)


def join_small(calls: Sequence[CallGradient]) -> Iterator[CallGradient]:
    """Joins small lookups, each of which would cost a step more than its rows do.

    Each table's stay in their order, so that the sums have the same bits.
    """
    runs: dict[Table, tuple[object, list[CallGradient]]] = {}
    for call in calls:
        if (form := _form_if_small(call)) is None:
            yield from (_as_one(run) for _, run in runs.values())
            yield call
            runs.clear()
        elif (found := runs.get(table := call.trace.tables[0])) and found[0] == form:
            found[1].append(call)
        else:
            if found:
                yield _as_one(found[1])
            runs[table] = form, [call]
    yield from (_as_one(run) for _, run in runs.values())


def _as_one(run: list[CallGradient]) -> CallGradient:
    if len(run) == 1:
        return run[0]
    trace = run[0].trace._replace(ids=torch.cat([call.trace.ids for call in run]), routes={})
    rows, holds = torch.cat([call.rows for call in run]), [call.hold for call in run]
    return CallGradient(trace, rows, holds, run[0].factor, None, run[0].captured)


def _form_if_small(call: CallGradient) -> tuple[object, ...] | None:
    trace, rows = call.trace, call.rows
    if trace.table_of is not None or trace.cell_of is not None or trace.factors is not None:
        return None
    if not (shape := tuple(rows.shape)) or math.prod(shape) > _SMALL_ELEMENTS:
        return None
    return call.factor, call.captured, trace.padded, rows.dtype, shape[1:]
