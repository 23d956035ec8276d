"""The tensors through which users reach a table's memory directly."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef


class Views:
    """Whether anyone may have written to a table through a view, or may read it so."""

    def __init__(self) -> None:
        self._alive: list[StorageWeakRef] = []
        self._written, self.given = False, 0

    def add(self, view: torch.Tensor) -> None:
        self.take_writes()
        self._alive.append(StorageWeakRef(view.untyped_storage()))
        self._written, self.given = True, self.given + 1

    def any_alive(self) -> bool:
        return bool(self._alive) and not all(view.expired() for view in self._alive)

    def take_writes(self) -> bool:
        """Since the last call."""
        self._alive = [view for view in self._alive if not view.expired()]
        written, self._written = self._written, bool(self._alive)
        return written
