"""Dealing blocks of rows to the ranks in turn."""

from typing import NamedTuple

import torch

from wholestore.compat.wholegraph._checks import check_below


class RoundRobin(NamedTuple):
    rows: int  # without the padding
    ranks: int
    block: int

    @property
    def share(self) -> int:
        """The rows of each shard, which are as many as rank 0 is dealt."""
        return self.dealt_to(0)

    def dealt_to(self, rank: int) -> int:
        rounds, rest = divmod(self.rows, self.ranks * self.block)
        return rounds * self.block + min(max(rest - rank * self.block, 0), self.block)

    def table_ids(self, ids: torch.Tensor) -> torch.Tensor:
        check_below(ids, self.rows)
        blocks, within = ids.long() // self.block, ids.long() % self.block
        rows = blocks % self.ranks * self.share + blocks // self.ranks * self.block + within
        return torch.where(ids < 0, -1, rows)

    def ids_of(self, rank: int, shard_rows: torch.Tensor) -> torch.Tensor:
        blocks = shard_rows // self.block * self.ranks + rank
        return blocks * self.block + shard_rows % self.block
