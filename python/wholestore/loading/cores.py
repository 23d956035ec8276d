"""Giving each rank of a host cores of its own."""

import itertools
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from wholestore.comm.communicator import Communicator, collective, job_of

_GPU_RANK_CORES = 2  # one launches kernels, and one prefetches

_log = logging.getLogger("wholestore")


@collective("pin_cores")
def pin_cores(comm: Communicator) -> list[int]:
    """Confines each rank to CPUs of its own, with a torch thread for each core.

    Collective. GPU ranks get up to two cores, and CPU ranks share out the rest. Ranks that a
    launcher has already pinned apart stay where they are.

    Args:
        comm: The ranks that share out their hosts' cores.

    Returns:
        This rank's CPUs.
    """
    job = job_of(comm, "pin_cores")
    with job.vote("pin_cores") as vote:
        allowed = sorted(os.sched_getaffinity(0))
        everyones = vote.share(allowed)
    with job.vote("pin_cores"):
        rivals = [rank for rank in job.hosts.neighbours if everyones.value[rank] == allowed]
        if len(rivals) > len(allowed):
            if job.rank == rivals[0]:
                _log.warning(
                    "%d ranks have %d CPUs, and must share them", len(rivals), len(allowed)
                )
            torch.set_num_threads(1)
            return allowed
        cores = _physical_cores(allowed)
        if len(cores) < len(rivals):
            cores = [[cpu] for core in cores for cpu in core]
        counts = core_counts(len(cores), [job.peers[rank].gpu is not None for rank in rivals])
        place = rivals.index(job.rank)
        own = cores[sum(counts[:place]) :][: counts[place]]
        cpus = sorted(itertools.chain(*own))
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread), cpus)
        torch.set_num_threads(len(own))
    return cpus


def core_counts(cores: int, has_gpu: Sequence[bool]) -> list[int]:
    """For each rank, given at least a core for each."""
    favoured = [rank for rank, gpu in enumerate(has_gpu) if not gpu] or range(len(has_gpu))
    counts = [min(_GPU_RANK_CORES, cores // len(has_gpu))] * len(has_gpu)
    for rank in itertools.islice(itertools.cycle(favoured), cores - sum(counts)):
        counts[rank] += 1
    return counts


def _physical_cores(cpus: list[int]) -> list[list[int]]:
    """Hyperthreads of one core stay together, or two ranks would slow each other."""
    cores: dict[object, list[int]] = {}
    for cpu in cpus:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else cpu, []).append(cpu)
    return list(cores.values())
