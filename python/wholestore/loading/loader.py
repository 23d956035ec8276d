"""What the loaders share: epochs, prefetch, features and resuming."""

import functools
import hashlib
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from wholestore.checks import MAX_PREFETCH, seed_bits, whole_number
from wholestore.errors import Explaining, InvalidTypeError, InvalidValueError
from wholestore.graph.batch import Batch
from wholestore.graph.picks import RandomState
from wholestore.graph.sampler import Sampler
from wholestore.loading.features import Features, FeatureSet
from wholestore.loading.prefetch import prefetched
from wholestore.loading.schedule import Schedule
from wholestore.tensor.whole_tensor import WholeTensor

_BATCH_FIELDS = (
    *("n_id", "edge_index", "e_id", "batch_size", "num_sampled_nodes", "num_sampled_edges"),
    *("batch", "input_id", "loss_weight", "edge_label_index", "edge_label"),
)


@dataclass(frozen=True)
class Options:
    batch_size: int
    global_batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    prefetch: int
    features: Features | None
    seed_features: Features | None
    edge_features: Features | None


@dataclass
class _Progress:
    epoch: int
    position: int = 0  # how many seeds of the epoch's order were handed out


class Loader:
    def __init__(
        self,
        operation: str,
        sampler: Sampler,
        options: Options,
        check_inputs: Callable[[], tuple[list[torch.Tensor | WholeTensor], str]],
    ) -> None:
        """Collective. `check_inputs` gives arrays with a row for each seed, and a signature."""
        if not isinstance(sampler, Sampler):
            raise InvalidTypeError(
                f"{operation}: the first argument must be a sampler, not {type(sampler).__name__}"
            )
        self._operation, self._sampler, self._job = operation, sampler, sampler._job
        self.epoch = 0
        with self._job.agree(operation) as call:
            inputs, signature = check_inputs()
            size = options.global_batch_size
            if size is None:
                size = whole_number("batch_size", options.batch_size, 1) * self._job.size
            self._schedule = Schedule(
                len(inputs[0]),
                whole_number("global_batch_size", size, 1),
                bool(options.shuffle),
                seed_bits(options.seed),
                bool(options.drop_last),
            )
            self._prefetch = whole_number("prefetch", options.prefetch, 0, MAX_PREFETCH)
            groups = {name: v for name, v in vars(options).items() if name.endswith("features")}
            self._features = FeatureSet(sampler, _BATCH_FIELDS, groups)
            self._checksum = _checksum(inputs[0])
            call.signature = (
                f"seeds with checksum {self._checksum:08x}, {self._schedule}, {self._features}, "
                f"prefetch={self._prefetch}{signature}"
            )
        tables = (sampler._csc.offsets, *(t for t in inputs if isinstance(t, WholeTensor)))
        self._collective = self._features.collective or any(table.collective for table in tables)
        if self._collective and self._prefetch:
            self._job.background.connect(operation)

    @property
    def epoch(self) -> int:
        """That of the next iteration. Setting it starts that epoch from its beginning."""
        return self._next.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._next = self._latest = _Progress(whole_number("epoch", epoch))

    def __len__(self) -> int:
        return len(self._schedule.starts())

    def __iter__(self) -> Iterator[Batch]:
        progress = self._latest = self._next
        self._next = _Progress(progress.epoch + 1)
        return self._batches(progress)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. It is the same on every rank."""
        return {**vars(self._latest), **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from there, with any number of ranks and batch size."""
        with Explaining(f"{self._operation}.load_state_dict"):
            if missing := self.state_dict().keys() - state.keys():
                raise InvalidValueError(f"it is not a loader's state: it lacks {sorted(missing)}")
            for name, own in self._order().items():
                if state[name] != own:
                    raise InvalidValueError(
                        f"the state is of a loader whose {name} is {state[name]}, not {own}; pass "
                        "the same seeds, shuffle and seed as then"
                    )
            position = whole_number("position", state["position"], 0, self._schedule.count)
            self.epoch = state["epoch"]
            self._next.position = position

    def _sample(self, epoch: int, start: int, positions: torch.Tensor, state: RandomState) -> Batch:
        """The subgraph of the inputs at `positions`, in the global batch that begins at `start`."""
        raise NotImplementedError

    def _order(self) -> dict[str, int]:
        schedule = self._schedule
        return {
            "seed_count": schedule.count,
            "seed_checksum": self._checksum,
            "shuffle": schedule.shuffle,
            "seed": schedule.seed,
        }

    def _batches(self, progress: _Progress) -> Iterator[Batch]:
        starts = self._schedule.starts(progress.position)
        loads = (functools.partial(self._load, progress.epoch, start) for start in starts)
        ahead = prefetched(self._job, self._operation, loads, self._prefetch, self._collective)
        with closing(ahead):
            for start, batch in zip(starts, ahead, strict=True):
                self._features.add_embeddings(batch)
                progress.position = self._schedule.whole(start).stop
                yield batch
        if self._latest is progress:
            self._latest = self._next

    def _load(self, epoch: int, start: int) -> Batch:
        job, schedule = self._job, self._schedule
        positions = schedule.inputs(epoch, schedule.share(start, job.rank, job.size))
        step = start // schedule.global_batch_size
        state = RandomState(self._sampler._state.seed, self._key(epoch, step))
        batch = self._sample(epoch, start, positions, state)
        vars(batch)["input_id"] = job.runtime.upload(positions)
        vars(batch)["loss_weight"] = len(positions) * job.size / len(schedule.whole(start))
        self._features.add_rows(batch)
        return batch

    def _key(self, *numbers: int) -> int:
        packed = struct.pack(f"<{1 + len(numbers)}Q", self._schedule.seed, *numbers)
        return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def _checksum(seeds: torch.Tensor | WholeTensor) -> int:
    """Of the values, whatever their dtype and strides. A table is the same on every rank anyway."""
    checksum = 0
    for part in () if isinstance(seeds, WholeTensor) else seeds.split(2**18):
        checksum = zlib.crc32(part.long().contiguous().numpy().tobytes(), checksum)
    return checksum
