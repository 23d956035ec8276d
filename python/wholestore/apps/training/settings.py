"""What one run of the trainer is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

HIDDEN = 64
DROPOUT = 0.5
LEARNING_RATE = 0.01
FANOUTS = (25, 10)
FANOUTS_OF_TIMED_LINKS = (25,)  # each end of each pair has a sample of its own, so a hop costs more


@dataclass(frozen=True)
class Settings:
    data: Path | None
    model: str
    memory_type: str
    memory_location: str
    fanouts: list[int]  # empty for those that suit the data
    batch_size: int
    epochs: int | None  # None to go on while validation rises
    seed: int
    train_embedding: bool = False
    sampler: str = "neighbor"
    task: str = "node"
    balance: str | list[float] | None = None
    attach: str | None = None
    cache_ratio: float = 0.0
    learning_rate: float = LEARNING_RATE
    hidden: int = HIDDEN
    dropout: float = DROPOUT
    edge_type: str | None = None
    output: Path | None = None
    quantize: str | None = None
    deterministic: bool = False
    y_kind: str | None = None
    all_known: bool = False

    @property
    def source(self) -> object:
        """The data's name, for messages."""
        return self.attach or self.data

    @property
    def of_the_model(self) -> dict[str, Any]:
        """Those that must stay as they are while a run goes on."""
        names = ("task", "model", "sampler", "fanouts", "hidden", "dropout", "learning_rate")
        others = ("train_embedding", "edge_type", "y_kind", "seed")
        return {name: getattr(self, name) for name in (*names, *others)}

    @property
    def x_on_disk(self) -> bool:
        return self.memory_location == "disk"

    @property
    def memory(self) -> dict[str, Any]:
        """Of all that is not on disk."""
        location = "cpu" if self.x_on_disk else self.memory_location
        return {"memory_type": self.memory_type, "memory_location": location}

    @property
    def loading(self) -> dict[str, Any]:
        """Nothing is prefetched, so that each phase can be timed."""
        order = {"batch_size": self.batch_size, "seed": self.seed}
        return {**order, "prefetch": 0, "balance": self.balance}


class StoppedError(Exception):
    """A signal has ended the run early, and its folder holds all that it needs to go on."""
