"""What the loaders share: epochs, prefetch, features and resuming."""

import functools
import hashlib
import itertools
import secrets
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from wholestore.checks import MAX_PREFETCH, seed_bits, whole_number
from wholestore.device.host import CPU
from wholestore.errors import Explaining, InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.edge_list import check_vector
from wholestore.loading.balance import Balance, Balancer, Split, check_balance
from wholestore.loading.epochs import EpochCheck, Schedule
from wholestore.loading.features import Features, FeatureSet, Versions
from wholestore.loading.prefetch import can_prefetch, prefetched
from wholestore.loading.stopwatch import WatchedWeight
from wholestore.sampling.arguments import choose_seed
from wholestore.sampling.batch import Batch
from wholestore.sampling.batch_maker import Sample, Seeds
from wholestore.sampling.engine import Engine
from wholestore.sampling.engine_types import RandomState
from wholestore.sampling.exclusion import Hidden
from wholestore.sampling.sampler import Sampler, maker_of
from wholestore.sampling.work_estimate import estimate_work
from wholestore.table.front.arguments import ArrayLike, check_ids
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.tracing import traced

InputColumn = torch.Tensor | WholeTensor


class BatchInputs(NamedTuple):
    """Consecutive inputs of a global batch. They stay on the host, which spares a GPU waits."""

    epoch: int
    first: int  # among the global batch's
    positions: torch.Tensor  # in the input
    rows: dict[str, torch.Tensor]  # of each column

    def narrowed(self, first: int, count: int) -> "BatchInputs":
        span = slice(first - self.first, first - self.first + count)
        rows = {name: column[span] for name, column in self.rows.items()}
        return BatchInputs(self.epoch, first, self.positions[span], rows)


class _Loaded(NamedTuple):
    sample: Sample
    inputs: BatchInputs  # all that it depends on


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int
    global_batch_size: int | None
    shuffle: bool
    seed: int | None
    drop_last: bool
    prefetch: int
    balance: Balance
    features: Features | None
    seed_features: Features | None
    edge_features: Features | None


@dataclass
class _Progress:
    epoch: int
    position: int = 0  # how many seeds of the epoch's order were handed out


class Loader:
    _hides = False  # whether a batch depends on the other ranks' inputs, through `_hidden`

    def __init__(
        self,
        operation: str,
        sampler: Sampler,
        options: LoaderOptions,
        check_inputs: Callable[[], tuple[dict[str, InputColumn], str]],
        fields: tuple[str, ...] = (),
    ) -> None:
        """Collective. `check_inputs` gives columns with a row for each input, and a signature.

        The first column holds the seeds. `fields` are those that the subclass adds to a batch.
        """
        self._operation, self._maker = operation, maker_of(sampler, operation)
        self._job, self._adopts_seed = self._maker.topology.job, options.seed is None
        self._next = self._latest = _Progress(0)
        self._extra_batches = 0
        with self._job.section(operation):
            self._set_up(options, check_inputs, fields)
            self._read_graph()

    def _set_up(
        self,
        options: LoaderOptions,
        check_inputs: Callable[[], tuple[dict[str, InputColumn], str]],
        fields: tuple[str, ...],
    ) -> None:
        operation = self._operation
        seed = choose_seed(self._job, operation, None) if self._adopts_seed else options.seed
        with self._job.vote(operation) as vote:
            self._columns, signature = check_inputs()
            inputs = list(self._columns.values())
            size = options.global_batch_size
            if size is None:
                size = whole_number("batch_size", options.batch_size, 1) * self._job.size
            self._schedule = Schedule(
                len(inputs[0]),
                whole_number("global_batch_size", size, 1),
                bool(options.shuffle),
                seed_bits(seed),
                bool(options.drop_last),
            )
            self._prefetch = whole_number("prefetch", options.prefetch, 0, MAX_PREFETCH)
            self._balance = check_balance(options.balance, self._job.size)
            groups = {name: v for name, v in vars(options).items() if name.endswith("features")}
            self._features = FeatureSet(self._maker, fields, groups)
            self._checksum = _checksum(inputs[0])
            tables = [table_of(rows, "inputs") for rows in inputs if isinstance(rows, WholeTensor)]
            held_back = vote.greatest(not all(can_prefetch(self._job, table) for table in tables))
            names = vote.share(secrets.token_hex(8))
            vote.signature = (
                f"seeds with checksum {self._checksum:08x}, {self._schedule}, {self._features}, "
                f"prefetch={self._prefetch}, balance={self._balance}, {list(self._columns)}"
                f"{signature}"
            )
        self._epochs = EpochCheck(self._job, names.value[0], self._schedule.shuffle)
        self._balancer = Balancer(self._job, self._balance)
        if held_back.value[0]:
            self._prefetch = 0
        self._input_tables, topology = tables, self._maker.topology
        exchanged = any(not table.placement.mapped for table in tables)
        self._collective = exchanged or self._features.collective or topology.collective
        if self._collective and self._prefetch:
            self._job.background.connect(operation)

    @property
    def epoch(self) -> int:
        """That of the next iteration. Setting it starts that epoch from its beginning."""
        return self._next.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._next = self._latest = _Progress(whole_number("epoch", epoch))
        self._epochs.restart()

    @property
    def shares(self) -> list[float]:
        """The part of the next global batch's work that each rank will get."""
        weights = self._balancer.split().weights
        return [weight / sum(weights) for weight in weights]

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __len__(self) -> int:
        return len(self._schedule.starts())

    def __iter__(self) -> Iterator[Batch]:
        if (epoch := self._epochs.after_failure(self.epoch)) != self.epoch:
            self._next = _Progress(epoch)
        progress = self._latest = self._next
        self._next = _Progress(progress.epoch + 1)
        return self._batches(progress)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out.

        Returns:
            A few numbers, which are the same on every rank.
        """
        return {**vars(self._latest), **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from a saved place, with any ranks and batch size.

        Args:
            state: What `state_dict` gave.

        Raises:
            InvalidValueError: It is of a loader with other seeds, `shuffle` or `seed`.
        """
        with Explaining(f"{self._operation}.load_state_dict"):
            if missing := self.state_dict().keys() - state.keys():
                raise InvalidValueError(f"it is not a loader's state: it lacks {sorted(missing)}")
            for name, own in self._order().items():
                if state[name] != own and not (name == "seed" and self._adopts_seed):
                    raise InvalidValueError(
                        f"the state is of a loader whose {name} is {state[name]}, not {own}; pass "
                        "the same seeds, shuffle and seed as then"
                    )
            position = whole_number("position", state["position"], 0, self._schedule.count)
            self.epoch = state["epoch"]
            self._next.position = position
            self._schedule = replace(self._schedule, seed=seed_bits(state["seed"]))

    def _hand_out(self, sample: Sample) -> Any:
        return self._maker.as_batch(*sample)

    def _read_graph(self) -> None:
        """Collective. Reads what every batch will need, such as node times."""
        raise NotImplementedError

    def _seeds(self, engine: Engine, part: BatchInputs) -> tuple[dict[int, Seeds], dict[str, Any]]:
        """By node type, and further fields for the batch."""
        raise NotImplementedError

    def _ends(
        self, engine: Engine, part: BatchInputs
    ) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        """The nodes that the inputs start from: their type, their ids, and the input of each."""
        raise NotImplementedError

    def _hidden(self, whole: BatchInputs) -> dict[int, Hidden]:
        """The edges to keep out of that global batch, by edge type."""
        return {}

    def _order(self) -> dict[str, int]:
        schedule = self._schedule
        return {
            "seed_count": schedule.count,
            "seed_checksum": self._checksum,
            "shuffle": schedule.shuffle,
            "seed": schedule.seed,
        }

    def _batches(self, progress: _Progress) -> Iterator[Batch]:
        schedule, balancer = self._schedule, self._balancer
        starts = schedule.starts(progress.position)
        steady = self._features.steady() if self._prefetch else itertools.repeat({})
        to_load, to_use = itertools.tee(
            (start, balancer.split(), next(steady), self._input_versions()) for start in starts
        )
        loads = (functools.partial(self._load, progress.epoch, *step[:3]) for step in to_load)
        ahead = prefetched(
            self._job, self._operation, loads, _tensors_of, self._prefetch, self._collective
        )
        balancer.stopwatch.start()
        with closing(ahead):
            for loaded, (start, split, versions, of_inputs) in zip(ahead, to_use, strict=True):
                sample = loaded.sample
                if self._prefetch and self._input_tables:
                    with self._section():
                        if self._outdated(loaded.inputs, of_inputs):
                            sample = self._load(progress.epoch, start, split, versions).sample
                self._features.complete(sample, versions)
                progress.position = schedule.whole(start).stop
                yield self._hand_out(sample)
                if start == starts[0]:
                    self._epochs.compare(self._operation, progress.epoch)
                typical = 2 * len(schedule.whole(start)) >= len(schedule.whole(0))
                balancer.end_step(self._operation, split, typical)
        if self._latest is progress:
            self._latest = self._next

    def _input_versions(self) -> list[int]:
        return [table.version for table in self._input_tables]

    def _outdated(self, read: BatchInputs, versions: list[int]) -> bool:
        """Whether inputs that were read ahead from tables of these versions have changed since."""
        changed = False
        if versions != self._input_versions():
            now = self._part(read.epoch, read.first, read.positions).rows
            changed = not all(_same_bytes(now[name], rows) for name, rows in read.rows.items())
        if not self._collective:
            return changed
        with self._job.vote(self._operation) as vote:  # then all ranks must load again
            anywhere = vote.greatest(changed)
        return anywhere.value[0] > 0

    def _section(self) -> AbstractContextManager[None, None]:
        """Around the loader's own collectives, but not embeddings, which may run users' hooks."""
        return self._job.section(self._operation) if self._collective else nullcontext()

    @traced("load_batch")
    def _load(self, epoch: int, start: int, split: Split, versions: Versions) -> _Loaded:
        job, schedule = self._job, self._schedule
        state = RandomState(self._maker.seed, self._key(epoch, start // schedule.global_batch_size))
        whole, places = schedule.whole(start), schedule.share(start, job.rank, job.size)
        balanced, everyones = self._balance is not None and job.size > 1, None
        needed = whole if balanced or self._hides else places
        with self._section():
            inputs = self._part(epoch, needed.start - start, schedule.inputs(epoch, needed))
            if balanced:
                own, everyones = self._own_share(inputs, split, state)
                places = whole[own]
            part = (
                inputs if places == needed else inputs.narrowed(places.start - start, len(places))
            )
            sample = self._sample(part, state, self._hidden(inputs), everyones)
            weight = len(places) * job.size / len(whole)
            if self._balancer.dynamic:
                weight = WatchedWeight(weight, self._balancer.stopwatch)
            sample.fields["loss_weight"] = weight
            self._features.read_ahead(sample, versions)
        return _Loaded(sample, inputs)

    def _batch_of(self, index: ArrayLike) -> Any:
        """A new sample for these positions in the input, outside the epochs."""
        with self._section():
            with self._job.vote_if(self._operation, self._collective):
                positions = check_ids(index, "index").to(CPU, torch.int64, copy=True)
                check_vector("index", positions.shape)
                check_nodes("index", positions, self._schedule.count)
            self._extra_batches += 1
            epoch = 2**64 - self._extra_batches  # which no run reaches
            state = RandomState(self._maker.seed, self._key(epoch, 0))
            part = self._part(epoch, 0, positions)
            sample = self._sample(part, state, self._hidden(part))
        sample.fields["loss_weight"] = 1.0
        self._features.complete(sample, {})
        return self._hand_out(sample)

    def _sample(
        self,
        part: BatchInputs,
        state: RandomState,
        hidden: dict[int, Hidden],
        everyones: dict[int, Seeds] | None = None,
        thorough: bool = False,
    ) -> Sample:
        with self._maker.engine(thorough) as engine:
            seeds, fields = self._seeds(engine, part)
            seeds = {kind: given.on(engine.runtime) for kind, given in seeds.items()}
            subgraph = self._maker.sample(engine, seeds, state, hidden, everyones)
            fields["input_id"] = part.positions
            fields = {name: engine.runtime.upload(value) for name, value in fields.items()}
        if engine.came_short:
            return self._sample(part, state, hidden, everyones, thorough=True)
        return Sample(subgraph, fields, {})

    def _part(self, epoch: int, first: int, positions: torch.Tensor) -> BatchInputs:
        rows = {name: column[positions].cpu() for name, column in self._columns.items()}
        return BatchInputs(epoch, first, positions, rows)

    def _own_share(
        self, whole: BatchInputs, split: Split, state: RandomState
    ) -> tuple[slice, dict[int, Seeds]]:
        """With `balance`: this rank's part of a global batch, and the seeds of all of it."""
        job, maker, count = self._job, self._maker, len(whole.positions)
        with maker.engine() as engine:
            upload = engine.runtime.upload
            ends = [(kind, upload(ids), upload(of)) for kind, ids, of in self._ends(engine, whole)]
            everyones = {
                kind: Seeds(torch.cat([ids for its, ids, _ in ends if its == kind]))
                for kind, _, _ in ends
            }
        if not self._balancer.dynamic:
            return split.by_count(count, job.rank), everyones
        work = ends[0][1].new_zeros(count)
        for kind, ids, inputs in ends:
            work.index_add_(0, inputs, estimate_work(maker.topology, maker.plan, kind, ids, state))
        return split.by_work(work.cpu().numpy(), job.rank), everyones

    def _key(self, *numbers: int) -> int:
        packed = struct.pack(f"<{1 + len(numbers)}Q", self._schedule.seed, *numbers)
        return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def _tensors_of(loaded: _Loaded) -> list[object]:
    return loaded.sample.values()


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Unlike `equal`, it takes NaN for itself."""
    return torch.equal(*(rows.flatten().view(torch.uint8) for rows in (one, other)))


def _checksum(seeds: torch.Tensor | WholeTensor) -> int:
    """Of the values, whatever their dtype and strides. A table is the same on every rank anyway."""
    checksum = 0
    for part in () if isinstance(seeds, WholeTensor) else seeds.split(2**18):
        checksum = zlib.crc32(part.long().contiguous().numpy().tobytes(), checksum)
    return checksum
