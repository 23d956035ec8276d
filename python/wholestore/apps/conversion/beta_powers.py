"""Between Adam's step count for a row and WholeGraph's `beta12t`, the two betas to that power."""

from collections.abc import Sequence

import numpy as np
import torch

import wholestore as ws

_MOST_STEPS = 2**24


class BetaPowers:
    """WholeGraph multiplies in float32 at each step, so its bits are not those of `beta ** n`."""

    def __init__(self, betas: Sequence[float]) -> None:
        self._betas = np.array(betas, np.float32)
        powers = np.ones((1, 2), np.float32)
        # A product ends at zero, or at a subnormal number that rounds back to itself.
        while len(powers) < _MOST_STEPS and (powers[-1] * self._betas != powers[-1]).any():
            factors = np.vstack([powers[-1:], np.tile(self._betas, (len(powers), 1))])
            powers = np.vstack([powers[:-1], np.multiply.accumulate(factors)])
        self._powers = powers
        self._slower = int(self._betas.argmax())
        self._rising = -powers[:, self._slower]

    def from_steps(self, steps: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._powers[steps.numpy().clip(0, len(self._powers) - 1)])

    def to_steps(self, powers: torch.Tensor, first_row: int) -> torch.Tensor:
        given = powers.numpy()
        above = np.searchsorted(self._rising, -given[:, self._slower]).clip(
            1, len(self._rising) - 1
        )
        gaps = [abs(self._rising[steps] + given[:, self._slower]) for steps in (above - 1, above)]
        steps = above - (gaps[0] <= gaps[1])
        fits = np.isclose(given, self._powers[steps], rtol=1e-3, atol=1e-30).all(1)
        if not fits.all():
            row = int(fits.argmin())
            raise ws.InvalidValueError(
                f"beta12t holds {given[row]} for row {first_row + row}, which is no power of the "
                f"betas {self._betas}; pass those of the training as --betas"
            )
        return torch.from_numpy(steps.astype(np.int32))
