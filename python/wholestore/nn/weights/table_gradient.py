"""One Parameter's gradient, which exists apart from its records only once a tool has asked for it.

Each rank has the lookups that it made. The gradient that they stand for is their mean over the
ranks, as under DDP, so whatever depends on that mean is collective.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.distributed as dist

from wholestore.nn.join.announced import announced
from wholestore.nn.optimizers.reduction import sums_at_owners
from wholestore.table.call_gradient import CallGradient, Factor, Trace
from wholestore.table.table import Table

MANY_CALLS = 8  # fewer are never summed before the step
MANY_BYTES = 32 * 2**20
_BYTES_OF_OBJECTS = 4096  # around a call's tensors


class TableGradient:
    """Calls on one table, and the factors that they still lack."""

    factor: Factor = 1.0
    unscale: Factor = 1.0  # apart, since a GradScaler passes it once for each optimizer
    overflowed: torch.Tensor | None = None  # as a GradScaler found it
    used_overflow: torch.Tensor | None = None  # that of the gradient before, which a step has used
    is_zeros = False  # as opposed to no gradient, with which a torch optimizer skips the step
    summed_bytes = 0  # what the distinct rows took when the calls were last summed
    _bytes = 0

    def __init__(self, table: Table, averaged: bool) -> None:
        self.table, self.averaged = table, averaged
        self.calls: list[CallGradient] = []

    @property
    def exists(self) -> bool:
        return self.is_zeros or bool(self.calls)

    def copy(self) -> Self:
        other = copy.copy(self)
        other.calls = list(self.calls)
        return other

    def assign(self, other: "TableGradient") -> None:
        """It becomes a copy of the other."""
        self.__dict__ = vars(other.copy())

    def scaled(self, unscale: Factor | None = None) -> list[CallGradient]:
        """The calls with all factors. `unscale` replaces what a GradScaler has passed."""
        for call in self.calls:
            call.check_unchanged()
        factor = self.factor * (self.unscale if unscale is None else unscale)
        if isinstance(factor, float) and factor == 1:
            return self.calls
        return [call.times(factor) for call in self.calls]

    def extend(self, calls: Sequence[CallGradient]) -> None:
        """Many calls are summed by row, so that they take little more than a dense gradient."""
        self.calls = [*self.scaled(1.0), *calls]
        self.factor = 1.0
        self._bytes += bytes_of(calls)
        dense_bytes = self.table.count * 4 * self._width
        enough = max(min(MANY_BYTES, 2 * dense_bytes), 2 * self.summed_bytes)
        if len(self.calls) >= MANY_CALLS and self._bytes > enough:
            self.calls = [self._of_rows(*_summed(self.calls))]
            self._bytes = self.summed_bytes = bytes_of(self.calls)

    def reopen(self) -> None:
        """Before a `backward` adds to it, whose gradient a GradScaler has yet to see."""
        self.unscale, self.overflowed, self.used_overflow = 1.0, None, None

    def zero(self) -> None:
        self._replace([])
        self.used_overflow = None

    def scale(self, factor: Factor) -> None:
        self.factor = self.factor * factor

    def note_unscale(self, inverse: Factor) -> None:
        """The last one counts. A scaler passes 1 where it only checks."""
        if isinstance(inverse, torch.Tensor):
            self.unscale = torch.where(inverse == 1, self.unscale, inverse)
        elif inverse != 1:
            self.unscale = inverse

    def overflow(self) -> torch.Tensor:
        """0, or NaN if this rank's part is not finite."""
        result = torch.zeros((), dtype=torch.float32, device=self.table.runtime.device)
        for part in (self.factor, *(call.overflow() for call in self.calls)):
            result += 0 * (part.to(result.device) if isinstance(part, torch.Tensor) else part)
        return result

    def change_elements(self, operation: str, change: Callable[[torch.Tensor], object]) -> None:
        """Collective. The owners change their rows in place, by a function that keeps zeros."""
        (found,) = at_owners(operation, [self])
        if found is not None:
            ids, sums = found
            change(sums)
            self._replace([self._of_rows(ids, sums).times(float(self._ranks_averaged))])

    def dense(self, operation: str) -> torch.Tensor | None:
        """Collective. All rows in float32, or None if no rank has a gradient."""
        table, job = self.table, self.table.job
        with job.section(operation):
            with job.vote(operation) as vote:
                vote.signature, shape = table.name, (table.count, self._width)
                rows = torch.zeros(shape, dtype=torch.float32, device=table.runtime.device)
                for call in self.scaled():
                    _add_rows(rows, *call.by_id())
                exists = vote.greatest(self.exists)
            if job.size > 1:
                with job.channel.committed(operation):
                    dist.all_reduce(rows, group=job.groups.users)
        rows = rows.div_(self._ranks_averaged).view(table.count, *table.row.shape)
        return rows if exists.value[0] else None

    def set_dense(self, rows: torch.Tensor) -> None:
        """Every rank passes all rows. Those of zeros count as not looked up."""
        calls = []
        if any(rows.stride()) or rows[:1].any():  # else it is one expanded zero, of any size
            flat = rows.detach().reshape(len(rows), self._width).to(self.table.runtime.device)
            ids = flat.any(1).nonzero().view(-1)
            share = self._ranks_averaged / self.table.job.size
            calls = [self._of_rows(ids, flat[ids]).times(share)] * bool(len(ids))
        self._replace(calls)
        self.is_zeros = True

    @property
    def _width(self) -> int:
        return torch.Size(self.table.row.shape).numel()

    @property
    def _ranks_averaged(self) -> int:
        return self.table.job.size if self.averaged else 1

    def _of_rows(self, ids: torch.Tensor, rows: torch.Tensor) -> CallGradient:
        holds = [call.hold for call in self.calls if call.hold is not None]
        return CallGradient(Trace.of_rows(self.table, ids), rows, holds or None)

    def _replace(self, calls: list[CallGradient]) -> None:
        """They have all factors, that of a GradScaler too."""
        self.is_zeros, self.overflowed = self.exists, self.overflowed if calls else None
        self.calls, self.factor = calls, 1 / self.unscale
        self._bytes = self.summed_bytes = bytes_of(calls)


def at_owners(
    operation: str, gradients: Sequence[TableGradient], more: Sequence[CallGradient] = ()
) -> list[tuple[torch.Tensor, torch.Tensor] | None]:
    """Collective. For each, the ids of this rank's that have a gradient, and their flat rows.

    It gives None where no rank has a call. `more` are calls that have not been split among them.
    """
    found: dict[int, tuple[torch.Tensor, torch.Tensor] | None] = {}
    while len(found) < len(gradients):
        # An exchange takes the tables of one job, each once.
        places: dict[Table, int] = {}
        for place, gradient in enumerate(gradients):
            if place not in found and next(iter(places), gradient.table).job is gradient.table.job:
                places.setdefault(gradient.table, place)
        chosen = [gradients[place] for place in places.values()]
        calls = [call for gradient in chosen for call in gradient.scaled()]
        job = chosen[0].table.job
        calls += [call for call in more if call.trace.tables[0].job is job]
        more = [call for call in more if call.trace.tables[0].job is not job]
        sums = sums_at_owners(operation, list(places), calls, [g.averaged for g in chosen])
        found.update(zip(places.values(), sums, strict=True))
    return [found[place] for place in range(len(gradients))]


@announced("norms")
def norms_of(
    operation: str,
    gradients: Sequence[TableGradient],
    order: float,
    more: Sequence[CallGradient] = (),
) -> torch.Tensor:
    """Collective. Each one's norm, in float64 on the host. `operation` must tell the order."""
    norms = torch.zeros(len(gradients), dtype=torch.float64, device="cpu")
    sums = at_owners(operation, gradients, more)
    for job in dict.fromkeys(gradient.table.job for gradient in gradients):
        places = [place for place, each in enumerate(gradients) if each.table.job is job]
        with job.section(operation), job.vote(operation) as vote:
            own = torch.stack([_norm(sums[place], order, job.runtime.device) for place in places])
            by_rank = vote.share(own.tolist())
        of_ranks = torch.tensor(by_rank.value, dtype=torch.float64, device="cpu")
        norms[places] = torch.linalg.vector_norm(of_ranks, order, dim=0)
    return norms


@announced("overflows")
def overflows(
    operation: str, gradients: Sequence[TableGradient], elsewhere: torch.Tensor | None = None
) -> torch.Tensor:
    """Collective. Whether any is not finite, or `elsewhere` is set, on any rank.

    Nothing waits for a GPU.
    """
    count = torch.zeros(1, dtype=torch.float32, device=gradients[0].table.runtime.device)
    count += 0 if elsewhere is None else elsewhere
    for gradient in gradients:
        if gradient.calls:
            count += gradient.overflow().isnan()
    for job in dict.fromkeys(g.table.job for g in gradients if g.table.job.size > 1):
        with job.section(operation):
            with job.vote(operation) as vote:
                vote.signature = f"{len(gradients)} tables"
            with job.channel.committed(operation):
                dist.all_reduce(count, group=job.groups.users)
    return count[0] > 0


def bytes_of(calls: Sequence[CallGradient]) -> int:
    return sum(call.nbytes + _BYTES_OF_OBJECTS for call in calls)


def _norm(
    found: tuple[torch.Tensor, torch.Tensor] | None, order: float, device: torch.device
) -> torch.Tensor:
    if found is None or not found[1].numel():
        return torch.zeros((), dtype=torch.float32, device=device)
    norm: torch.Tensor = torch.linalg.vector_norm(found[1], order)
    return norm


def _summed(calls: Sequence[CallGradient]) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct ids, and the sum of each one's rows."""
    ids = torch.cat([call.trace.ids.long() for call in calls]).unique()
    ids = ids[ids >= calls[0].trace.tables[0].lowest_id]
    sums = ids.new_zeros((len(ids), calls[0].trace.unit), dtype=torch.float32)
    for call in calls:
        its_ids, rows = call.by_id()
        _add_rows(sums, torch.searchsorted(ids, its_ids), rows)
    return ids, sums


def _add_rows(sums: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> None:
    """By the call that adds in a fixed order on that device."""
    if sums.is_cpu:
        sums.index_add_(0, places, rows)
    else:
        sums.index_put_((places,), rows, accumulate=True)
