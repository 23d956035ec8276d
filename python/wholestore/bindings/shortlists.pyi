from collections.abc import Iterable

from torch import Tensor

def fill_shortlists(
    scores: Tensor,
    places: Tensor,
    queries: Tensor,
    metric: int,
    smallest_norm: float,
    blocks: Iterable[tuple[int, Tensor, Tensor]],
    threads: int,
) -> float: ...
