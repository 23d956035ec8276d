"""Which memory types a job can use."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from wholestore.checks import one_of
from wholestore.comm.job import Job
from wholestore.device.cuda import CudaRuntime
from wholestore.device.select import why_no_cuda
from wholestore.errors import InvalidValueError
from wholestore.memory.row_format import RowFormat

MEMORY_TYPES = ("auto", "continuous", "chunked", "hierarchy", "distributed")
MEMORY_LOCATIONS = ("cpu", "cuda")


class Allocator(Protocol):
    """Makes shards that only their owner reaches. Both calls are collective, and take `Ids`."""

    @property
    def name(self) -> str:
        """What a table gives as its `memory_location`."""

    def allocate(self, job: Job, operation: str, ids: Any, row: RowFormat) -> Any:
        """`Shards` of zeros, or for keys of the rows of their seed."""

    def beside(self, shards: Any, operation: str, ids: Any, row: RowFormat, value: float) -> Any:
        """Those of an optimizer's state for the table of these shards, full of `value`."""


class Place:
    """A `memory_location` that brings shards of its own kind."""

    def _allocator(self) -> Allocator:
        raise NotImplementedError


@dataclass(frozen=True)
class Placement:
    memory_type: str  # never "auto"
    location: str
    gpu_granule: int | None = None
    for_workers: bool = True  # which costs an open file for each mapped table in host memory
    automatic: bool = field(default=False, compare=False)  # if "auto" chose the type
    place: Allocator | None = None

    @property
    def mapped(self) -> bool:
        """Whether every rank maps every row."""
        return self.memory_type in ("continuous", "chunked")

    @property
    def shared(self) -> bool:
        """Whether every rank maps the rows of its host."""
        return self.memory_type != "distributed"


ON_DISK = Placement("chunked", "disk")


def choose_placement(
    job: Job, operation: str, memory_type: str, location: str | Place
) -> Placement:
    """Collective. Checks the request against what every rank can do, and resolves "auto"."""
    if isinstance(location, Place):
        return _choose_place(job, operation, memory_type, location)
    hosts = len(job.hosts.ranks_of)
    with job.vote(operation) as vote:
        one_of("memory_type", memory_type, MEMORY_TYPES)
        one_of("memory_location", location, MEMORY_LOCATIONS)
        vote.signature = f"{memory_type!r}, {location!r}"
        obstacle = _why_not_shared(job, location)
        if obstacle and memory_type not in ("auto", "distributed"):
            raise InvalidValueError(
                f"{memory_type} memory needs the ranks of a host to map each other's, but "
                f"{obstacle}; use memory_type='distributed' or 'auto'"
            )
        if hosts > 1 and memory_type in ("continuous", "chunked"):
            raise InvalidValueError(
                f"{memory_type} memory needs every rank to map every other's, but the job spans "
                f"{hosts} hosts; use memory_type='hierarchy', 'distributed' or 'auto'"
            )
        granule = 0
        if location == "cuda" and not obstacle:
            assert isinstance(job.runtime, CudaRuntime)
            granule = job.runtime.backend.granularity()
        obstacles, granules = vote.share(obstacle), vote.greatest(granule)
    if automatic := memory_type == "auto":
        shared = "chunked" if hosts == 1 else "hierarchy"
        memory_type = "distributed" if any(obstacles.value) else shared
    granule = 0 if memory_type == "distributed" else granules.value[0]
    return Placement(memory_type, location, granule or None, automatic=automatic)


def _choose_place(job: Job, operation: str, memory_type: str, place: Place) -> Placement:
    with job.vote(operation) as vote:
        allocator = place._allocator()  # noqa: SLF001
        vote.signature = f"{memory_type!r}, {allocator.name!r}"
        if one_of("memory_type", memory_type, MEMORY_TYPES) not in ("auto", "distributed"):
            raise InvalidValueError(
                f"a table on a {type(place).__name__} cannot be {memory_type}, since only a row's "
                "owner reaches it; use memory_type='auto'"
            )
    return Placement("distributed", allocator.name, place=allocator)


def is_supported(job: Job, memory_type: str, location: str) -> bool:
    """Whether this rank would let `choose_placement` have it."""
    if location == "cuda" and any(peer.gpu is None for peer in job.peers):
        return False
    if Placement(memory_type, location).mapped and len(job.hosts.ranks_of) > 1:
        return False
    return memory_type == "distributed" or not _why_not_shared(job, location)


def _why_not_shared(job: Job, location: str) -> str | None:
    if location == "cpu":
        return None
    if without_gpu := [rank for rank, peer in enumerate(job.peers) if peer.gpu is None]:
        cause = f" ({why_no_cuda()})" if job.rank in without_gpu and why_no_cuda() else ""
        raise InvalidValueError(
            f"memory_location='cuda' needs a GPU on every rank, but rank {without_gpu[0]} runs on "
            f"the CPU{cause}; use memory_location='cpu'"
        )
    assert isinstance(job.runtime, CudaRuntime)
    if not job.runtime.backend.shares_memory():
        return f"{job.runtime.device} cannot share memory through descriptors"
    for rank in job.hosts.neighbours:
        if not job.runtime.backend.can_map(job.peers[rank].gpu or ""):
            return f"rank {job.rank} has no peer access to rank {rank}'s GPU, or cannot see it"
    return None
