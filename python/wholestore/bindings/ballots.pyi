from collections.abc import Sequence

def encode_ballot(
    digest: int, numbers: Sequence[int], counts: Sequence[Sequence[int]]
) -> bytes: ...
def tally_ballots(
    ballots: list[bytes], numbers: int, rank: int
) -> tuple[list[int], list[list[int]]] | None: ...
