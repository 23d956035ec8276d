"""Which ranks share a host."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from wholestore.device.limits import boot_id


class Peer(NamedTuple):
    host: str  # equal for ranks that can pass descriptors to each other
    gpu: str | None  # its UUID


class Hosts:
    """As one rank sees them. Hosts are numbered in the order of their first ranks."""

    def __init__(self, names: Sequence[str], rank: int) -> None:
        by_name: dict[str, list[int]] = {}
        for other, name in enumerate(names):
            by_name.setdefault(name, []).append(other)
        self.names, self.size = list(names), len(names)
        self.ranks_of = list(by_name.values())
        self.most_ranks = max(map(len, self.ranks_of))
        self.neighbours = by_name[names[rank]]  # with this rank
        self.own = self.ranks_of.index(self.neighbours)
        self.place = self.neighbours.index(rank)


def host_identity() -> str:
    try:
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        network = ""
    return f"{boot_id()}/{network}/{os.geteuid()}"
