"""The gradient of an embedding's rows, as the lookups that gave it and a factor."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from wholestore._torch import version_of
from wholestore.embedding.advice import Advice, Adviser
from wholestore.errors import InvalidValueError
from wholestore.exchange.push import BagRows, GradientRows

Factor = float | torch.Tensor  # a tensor while it lies on a GPU, so that nothing waits for it


class Pooled(NamedTuple):
    """How the ids of a pooled lookup share the rows of their bags. pooling.hpp has the arrays."""

    bag_of: torch.Tensor
    factors: torch.Tensor | None
    winners: torch.Tensor | None
    sizes: torch.Tensor


@dataclass(slots=True)
class Lookup:
    """The gradient of one lookup."""

    ids: torch.Tensor  # in one dimension, and negative for the padding row
    rows: torch.Tensor
    factor: float = 1.0  # which the rows still lack
    version: int | None = None  # of `rows`, while others may change them
    padded: bool = False
    pooled: Pooled | None = None
    hold: object = None  # whatever keeps its keys from eviction

    def for_step(self) -> GradientRows:
        return self.rows if self.pooled is None else BagRows(self.rows, *self.pooled[:3])

    def row_for_each_id(self) -> torch.Tensor:
        """In float32, and with the factor."""
        if self.pooled is None:
            return self.rows.reshape(len(self.ids), -1).float() * self.factor
        bag_of, factors, winners, sizes = self.pooled
        rows = self.rows.reshape(len(sizes), -1).float()[bag_of] * self.factor
        if winners is not None:
            positions = torch.arange(len(bag_of), device=bag_of.device)[:, None]
            rows.masked_fill_(winners.view(len(sizes), -1)[bag_of] != positions, 0)
        return rows if factors is None else rows * factors[:, None]

    def times(self, factor: Factor) -> "Lookup":
        if not isinstance(factor, torch.Tensor):
            return replace(self, factor=self.factor * factor)
        rows = self.rows.to(torch.float32) * factor.to(self.rows.device)
        return replace(self, rows=rows, version=None)

    def overflow(self) -> torch.Tensor:
        """0, or NaN if a gradient is not finite."""
        rows = self.rows
        if self.pooled is not None and rows.numel():
            _, factors, _, sizes = self.pooled
            sums = rows.reshape(len(sizes), -1).sum(1, dtype=torch.float32)
            rows = sums.masked_fill_(sizes == 0, 0) + (0 if factors is None else factors.sum())
        elif self.padded and rows.numel():
            sums = rows.reshape(len(self.ids), -1).sum(1, dtype=torch.float32)
            rows = sums.masked_fill_(self.ids < 0, 0)
        return rows.sum(dtype=torch.float32).mul_(0 * self.factor)


class SparseGradient:
    """What `nn.Embedding` would hold in `weight.grad` on this rank."""

    # Most gradients keep these defaults, and one is made for each table in each step.
    factor: Factor = 1.0
    unscale: Factor = 1.0  # the inverse of a GradScaler's scale
    scaler_saw: str | None = None  # the stand-in that `unscale` came through
    scalings: tuple[tuple[str, object, object], ...] = ()  # that the other stand-in may repeat
    stepped = False  # a dense optimizer has, so the row optimizer's turn is still to come
    cleared = False
    cleared_by_dense = False
    averaged: torch.Tensor | None = None  # by DDP; NaN if any rank's gradient is not finite
    _overflow: Factor = 0.0  # of the first `_checked` lookups
    _checked = 0

    def __init__(self, adviser: Adviser, ranks: int) -> None:
        self.adviser, self.ranks = adviser, ranks
        self.lookups: list[Lookup] = []

    @property
    def is_scaled(self) -> bool:
        return self.scaler_saw is not None or not isinstance(self.factor, float) or self.factor != 1

    def copy(self) -> Self:
        other = copy.copy(self)
        other.lookups = list(self.lookups)
        return other

    def scaled(self, unscale: Factor | None = None) -> list[Lookup]:
        """The lookups with all factors. `unscale` replaces what a GradScaler has passed."""
        for lookup in self.lookups:
            if lookup.version is not None and version_of(lookup.rows) != lookup.version:
                raise InvalidValueError(
                    "a tensor that was passed to backward() has been changed in place, and the "
                    "embedding's rows still need it; pass a clone, or change it after step()"
                )
        factor = self.factor * (self.unscale if unscale is None else unscale)
        if isinstance(factor, float) and factor == 1:
            return self.lookups
        return [lookup.times(factor) for lookup in self.lookups]

    def reopen(self) -> None:
        """Before more lookups join, which nothing that was done so far applies to."""
        # What came through the anchor only anticipated the row optimizer's own unscaling.
        self.lookups = self.scaled(None if self.scaler_saw == "handle" else 1.0)
        self._overflow = self._overflow + 0 * self.factor
        self.factor = self.unscale = 1.0
        self.scaler_saw, self.scalings = None, ()
        self.stepped = self.cleared = self.cleared_by_dense = False

    def clear(self) -> None:
        """After a dense optimizer's step, the lookups stay for the row optimizer."""
        if not self.stepped:
            self._replace([])
        self.cleared = True

    def scale(self, factor: Factor) -> None:
        self.factor = self.factor * factor

    def is_repeated(self, through: str, scaling: object, operand: object) -> bool:
        """A loop over two optimizers' parameters meets both stand-ins, and must count once."""
        for index, (other, earlier, _) in enumerate(self.scalings):
            if other != through and earlier == scaling:
                self.scalings = self.scalings[:index] + self.scalings[index + 1 :]
                return True
        self.scalings += ((through, scaling, operand),)  # which keeps the operand's id in use
        return False

    def note_unscale(self, through: str, inverse: Factor) -> None:
        """A scaler comes once for each optimizer, and the row optimizer's visit counts."""
        if self.scaler_saw != "handle":
            self.unscale, self.scaler_saw = inverse, through

    def change_elements(self, change: Callable[[torch.Tensor], object], mends: bool) -> None:
        """Applies a function in place to each row's summed gradient."""
        if self.ranks > 1:
            self.adviser.warn(Advice.BY_RANK)
        lookups = [lookup for lookup in self.scaled() if lookup.rows.numel()]
        averaged = None if mends else self.averaged
        if lookups:
            ids, places = torch.cat([lookup.ids for lookup in lookups]).unique(return_inverse=True)
            rows = torch.cat([lookup.row_for_each_id() for lookup in lookups])
            sums = rows.new_zeros(len(ids), rows.shape[1])
            change(sums.index_put_((places,), rows, accumulate=True))
            padded, holds = any(each.padded for each in lookups), [each.hold for each in lookups]
            lookups = [Lookup(ids, sums, padded=padded, hold=holds)]
        self._replace(lookups)
        self.factor, self.averaged = 1 / self.unscale, averaged

    def overflow(self, device: torch.device) -> torch.Tensor:
        """0, or NaN if the gradient is not finite. Under DDP the ranks get the same."""
        for lookup in self.lookups[self._checked :]:
            self._overflow = self._overflow + lookup.overflow()
        self._checked = len(self.lookups)
        result = torch.zeros((), dtype=torch.float32, device=device)
        for part in (self._overflow, self.factor, self.averaged):
            if part is not None:
                result += 0 * (part.sum().to(device) if isinstance(part, torch.Tensor) else part)
        return result

    def take_average(self, averaged: torch.Tensor) -> None:
        self.averaged = averaged
        if self.ranks > 1:  # and so `backward` has looked at every lookup
            self._checked = len(self.lookups)

    def _replace(self, lookups: list[Lookup]) -> None:
        self.lookups, self.factor, self.averaged = lookups, 1.0, None
        self._overflow, self._checked = 0.0, 0
