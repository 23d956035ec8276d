"""One rank's part of a list of edges, and the checks of what users pass as one."""

from typing import NamedTuple

import numpy as np
import torch

from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.edges.blocks import WEIGHT_RULE, find_bad_weight
from wholestore.table.front.arguments import ArrayLike, as_tensor, check_ids

CHUNK_EDGES = 2**19  # bounds the temporaries of work on a whole list


class EdgeList(NamedTuple):
    """Contiguous columns on the host."""

    sources: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor | None = None  # float32
    ids: torch.Tensor | None = None
    first_id: int = 0  # without `ids`, they count up from this
    skips_loops: bool = False  # in `chunk`, so that the whole list needs no copy

    def reversed(self, with_loops: bool) -> "EdgeList":
        return self._replace(sources=self.targets, targets=self.sources, skips_loops=not with_loops)

    def loops(self) -> torch.Tensor:
        """The node of each self loop."""
        chunks = zip(self.sources.split(CHUNK_EDGES), self.targets.split(CHUNK_EDGES), strict=True)
        found = [ends.numpy()[ends.numpy() == others.numpy()] for ends, others in chunks]
        return torch.from_numpy(np.concatenate(found))

    def chunk(self, first: int) -> "EdgeList":
        """Of the next `CHUNK_EDGES` from `first` on, those that count."""
        span = slice(first, first + CHUNK_EDGES)
        sources, targets = self.sources[span], self.targets[span]
        weights, ids = (None if c is None else c[span] for c in (self.weights, self.ids))
        if not self.skips_loops or (wanted := sources.numpy() != targets.numpy()).all():
            return EdgeList(sources, targets, weights, ids, self.first_id + first)
        kept = torch.from_numpy(wanted.nonzero()[0])
        return EdgeList(
            sources.index_select(0, kept),
            targets.index_select(0, kept),
            None if weights is None else weights.index_select(0, kept),
            kept + (self.first_id + first) if ids is None else ids.index_select(0, kept),
        )


def check_columns(src: ArrayLike, dst: ArrayLike, weight: ArrayLike) -> dict[str, torch.Tensor]:
    """The arguments as equally long tensors, wherever they lie."""
    given = {"src": check_ids(src, "src"), "dst": check_ids(dst, "dst")}
    if weight is not None:
        given["weight"] = as_tensor("weight", weight, torch.float64)
    for name, column in given.items():
        check_vector(name, column.shape)
        if len(column) != len(given["src"]):
            raise InvalidValueError(
                f"src and {name} must be equally long, not {len(given['src'])} and {len(column)}"
            )
    return given


def check_vector(name: str, shape: torch.Size) -> None:
    if len(shape) != 1:
        raise InvalidValueError(f"{name} must have one dimension, not the shape {tuple(shape)}")


def as_edge_list(
    src: torch.Tensor, dst: torch.Tensor, weight: torch.Tensor | None = None, first: int = 0
) -> EdgeList:
    """`first` is the first edge's place in the arguments, for messages."""
    weights = None if weight is None else as_weights(weight, first)
    return EdgeList(cpu_runtime().upload(src), cpu_runtime().upload(dst), weights)


def as_weights(given: torch.Tensor, first: int | torch.Tensor) -> torch.Tensor:
    """For messages, `first` is the first edge's id, or holds the ids of all."""
    if given.is_complex():
        raise InvalidTypeError(f"weight must hold real numbers, not {given.dtype}")
    weights = cpu_runtime().upload(given, torch.float32)
    for done in range(0, len(given), CHUNK_EDGES):
        span = slice(done, done + CHUNK_EDGES)
        exact = given[span].cpu().double().numpy()
        if (edge := find_bad_weight(exact, weights[span].numpy())) is not None:
            number = first + done + edge if isinstance(first, int) else int(first[done + edge])
            raise InvalidValueError(f"the weight of edge {number} is {exact[edge]}; {WEIGHT_RULE}")
    return weights
