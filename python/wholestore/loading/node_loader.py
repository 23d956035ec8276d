"""Batches for node-level tasks."""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Mapping

import torch

from wholestore.checks import seed_bits, whole_number
from wholestore.embedding.module import Embedding
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.graph.batch import Batch
from wholestore.graph.graph import check_nodes
from wholestore.graph.sampler import NeighborSampler, RandomState
from wholestore.loading.schedule import Schedule
from wholestore.runtime.select import cpu_runtime
from wholestore.tensor.arguments import ArrayLike, check_ids
from wholestore.tensor.whole_tensor import WholeTensor

Features = Mapping[str, WholeTensor | Embedding]

_BATCH_FIELDS = (
    *("n_id", "edge_index", "e_id", "batch_size", "num_sampled_nodes", "num_sampled_edges"),
    *("input_id", "loss_weight"),
)


class NodeLoader:
    """Splits `seeds`, which every rank passes in full, into batches across the ranks.

    Making it is collective. Each seed comes once an epoch, and every rank takes the same number of
    steps, so a rank's last batch may be empty. Each iteration is the next epoch.

    A batch gains the rows of `features` for its nodes, of `seed_features` for its seeds and of
    `edge_features` for its edges. `input_id` gives each seed's position in `seeds`. A mean loss
    times `loss_weight` makes DDP's gradient that of the global batch.
    """

    def __init__(
        self,
        sampler: NeighborSampler,
        seeds: ArrayLike,
        *,
        batch_size: int = 1024,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        features: Features | None = None,
        seed_features: Features | None = None,
        edge_features: Features | None = None,
    ) -> None:
        if not isinstance(sampler, NeighborSampler):
            raise InvalidTypeError(
                f"NodeLoader: the first argument must be a sampler, not {type(sampler).__name__}"
            )
        self._sampler, self._job = sampler, sampler._job
        self.epoch = 0  # of the next iteration
        with self._job.agree("NodeLoader") as call:
            self._seeds = _check_seeds(seeds, sampler._graph.num_nodes)
            if global_batch_size is None:
                global_batch_size = whole_number("batch_size", batch_size, 1) * self._job.size
            self._schedule = Schedule(
                len(self._seeds),
                whole_number("global_batch_size", global_batch_size, 1),
                bool(shuffle),
                seed_bits(seed),
                bool(drop_last),
            )
            self._features = _check_features(sampler, features, seed_features, edge_features)
            checksum = zlib.crc32(self._seeds.numpy().data)
            call.signature = f"seeds with checksum {checksum:08x}, {self._schedule}"

    def __len__(self) -> int:
        return self._schedule.steps

    def __iter__(self) -> Iterator[Batch]:
        epoch = whole_number("epoch", self.epoch)
        self.epoch += 1
        return (self._load(epoch, step) for step in range(len(self)))

    def _load(self, epoch: int, step: int) -> Batch:
        job = self._job
        positions = self._schedule.share(epoch, step, job.rank, job.size)
        batch = self._sampler._sample(self._seeds[positions], self._random_state(epoch, step))
        fields = vars(batch)
        fields["input_id"] = job.runtime.upload(positions)
        fields["loss_weight"] = len(positions) * job.size / self._schedule.size_of(step)
        all_ids = (batch.n_id, batch.n_id[: batch.batch_size], batch.e_id)
        for sources, ids in zip(self._features, all_ids, strict=True):
            for name, source in sources.items():
                fields[name] = source(ids) if isinstance(source, Embedding) else source.gather(ids)
        return batch

    def _random_state(self, epoch: int, step: int) -> RandomState:
        key = struct.pack("<3Q", self._schedule.seed, epoch, step)
        subsequence = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
        return RandomState(self._sampler._state.seed, subsequence)


def _check_seeds(seeds: ArrayLike, nodes: int) -> torch.Tensor:
    ids = cpu_runtime().upload(check_ids(seeds, "seeds"))
    if ids.dim() != 1:
        raise InvalidValueError(f"seeds must have one dimension, not the shape {tuple(ids.shape)}")
    check_nodes("seeds", ids, nodes)
    return ids


def _check_features(sampler: NeighborSampler, *groups: Features | None) -> list[Features]:
    taken = set(_BATCH_FIELDS)
    checked: list[Features] = []
    for argument, group in zip(("features", "seed_features", "edge_features"), groups, strict=True):
        if not isinstance(group, Mapping | None):
            raise InvalidTypeError(f"{argument} must be a dict such as {{'x': table}}")
        checked.append(dict(group or {}))
        for name, source in checked[-1].items():
            if not isinstance(source, WholeTensor | Embedding):
                raise InvalidTypeError(
                    f"{argument}[{name!r}] must be a WholeTensor or an Embedding, not "
                    f"{type(source).__name__}; make one with from_tensor()"
                )
            if name in taken:
                raise InvalidValueError(f"a batch already has {name!r}; choose another name")
            taken.add(name)
            rows = len(source.weight if isinstance(source, Embedding) else source)
            if argument != "edge_features" and rows < sampler._graph.num_nodes:
                raise InvalidValueError(
                    f"{argument}[{name!r}] has {rows} rows, but the graph has "
                    f"{sampler._graph.num_nodes} nodes"
                )
    if checked[-1] and not sampler._edge_ids:
        raise InvalidValueError("edge_features needs a sampler that was made with edge_ids=True")
    return checked
