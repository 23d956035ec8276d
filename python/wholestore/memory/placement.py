"""Which memory types a job can use."""

from dataclasses import dataclass

from wholestore.checks import one_of
from wholestore.comm.job import Job
from wholestore.errors import InvalidValueError
from wholestore.runtime.cuda import CudaRuntime
from wholestore.runtime.select import why_no_cuda

MEMORY_TYPES = ("auto", "continuous", "chunked", "distributed")
MEMORY_LOCATIONS = ("cpu", "cuda")


@dataclass(frozen=True)
class Placement:
    memory_type: str  # never "auto"
    location: str
    gpu_granule: int | None = None

    @property
    def mapped(self) -> bool:
        """Whether every rank maps every row."""
        return self.memory_type != "distributed"


def choose_placement(job: Job, operation: str, memory_type: str, location: str) -> Placement:
    """Collective. Checks the request against what every rank can do, and resolves "auto"."""
    with job.agree(operation) as call:
        one_of("memory_type", memory_type, MEMORY_TYPES)
        one_of("memory_location", location, MEMORY_LOCATIONS)
        call.signature = f"{memory_type!r}, {location!r}"
        obstacle = _why_not_mapped(job, location)
        if obstacle and memory_type in ("continuous", "chunked"):
            raise InvalidValueError(
                f"{memory_type} memory needs every rank to map every other's, but {obstacle}; "
                "use memory_type='distributed' or 'auto'"
            )
        call.numbers[:, 0] = obstacle is not None
        if location == "cuda" and not obstacle:
            assert isinstance(job.runtime, CudaRuntime)
            call.numbers[:, 1] = job.runtime.backend.granularity()
    if memory_type == "auto":
        memory_type = "distributed" if call.numbers[:, 0].any() else "chunked"
    granule = 0 if memory_type == "distributed" else int(call.numbers[:, 1].max())
    return Placement(memory_type, location, granule or None)


def _why_not_mapped(job: Job, location: str) -> str | None:
    without_gpu = [rank for rank, peer in enumerate(job.peers) if peer.gpu is None]
    if location == "cuda" and without_gpu:
        cause = f" ({why_no_cuda()})" if job.rank in without_gpu and why_no_cuda() else ""
        raise InvalidValueError(
            f"memory_location='cuda' needs a GPU on every rank, but rank {without_gpu[0]} runs on "
            f"the CPU{cause}; use memory_location='cpu'"
        )
    if len(job.neighbours) < job.size:
        return f"the job spans {len({peer.host for peer in job.peers})} hosts"
    if location == "cuda":
        assert isinstance(job.runtime, CudaRuntime)
        if not job.runtime.backend.shares_memory():
            return f"{job.runtime.device} cannot share memory through descriptors"
        for rank, peer in enumerate(job.peers):
            if not job.runtime.backend.can_map(peer.gpu or ""):
                return f"rank {job.rank} has no peer access to rank {rank}'s GPU, or cannot see it"
    return None
