"""A key's usage is one number: the clock of its last use, above the count of its uses."""

import torch

from wholestore.bindings.keys import USE_BITS

POLICIES = ("lru", "lfu")
MOST_USES = 2**USE_BITS - 1
MOST_WAITING = 2**20


def scores_of(numbers: torch.Tensor, policy: str) -> torch.Tensor:
    """The keys with the lowest go first."""
    if policy == "lru":
        return numbers
    scores: torch.Tensor = (numbers & MOST_USES) << (63 - USE_BITS) | numbers >> USE_BITS
    return scores
