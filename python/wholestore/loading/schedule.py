"""Which seeds each rank takes at each step of an epoch."""

from dataclasses import dataclass

import torch

from wholestore.bindings.graph import permute
from wholestore.runtime.host import CPU


@dataclass(frozen=True)
class Schedule:
    """Global batches depend on the seed and the epoch, and not on the number of ranks."""

    count: int
    global_batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.count, self.global_batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def size_of(self, step: int) -> int:
        return min(self.global_batch_size, self.count - step * self.global_batch_size)

    def share(self, epoch: int, step: int, rank: int, ranks: int) -> torch.Tensor:
        """The positions in the input of one rank's seeds. Shares differ by at most one seed."""
        least, extra = divmod(self.size_of(step), ranks)
        first = step * self.global_batch_size + rank * least + min(rank, extra)
        positions = torch.arange(first, first + least + (rank < extra), device=CPU)
        if self.shuffle:
            permute(self.count, self.seed, epoch, first, positions)
        return positions
