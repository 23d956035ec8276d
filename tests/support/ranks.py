"""Real processes that stay alive between tests, since importing torch takes seconds."""

import contextlib
import os
import unittest
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import wholestore as ws
from support import emulator, frozen
from support.forked import ForkedRanks
from wholestore.comm import bootstrap
from wholestore.device.select import why_no_cuda


class Place(NamedTuple):
    memory_type: str
    memory_location: str

    @property
    def options(self):
        return self._asdict()

    @property
    def mapped(self):
        return self.memory_type in ("continuous", "chunked")


def why_unavailable(backend):
    if backend == "emulated" and not emulator.LIBRARY.exists():
        return "the emulator is not built; run `make emulator`"
    return why_no_cuda() if backend == "cuda" else None


def device_for(backend):
    """Two emulated ranks have a GPU each, and more than two share them."""
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    if backend == "mixed":  # one GPU rank, real where it can be, and then CPU ranks
        backend = "cpu" if rank > 0 else "emulated" if why_no_cuda() else "cuda"
    return emulator.emulated_gpu(rank % 2) if backend == "emulated" else backend


def on_gpu(comm):
    """Whether the CUDA backend is at work, emulated or not."""
    return comm._job.peers[comm.rank].gpu is not None


def gathered(comm, value):
    """Every rank's value."""
    values = [None] * comm.size
    torch.distributed.all_gather_object(values, value, group=comm.group)
    return values


def record_transfers(comm):
    """The bytes that each later all-to-all of payload sends from this rank."""
    transport, sizes = comm._job.transport, []
    start = transport.start

    def recording(operation, payloads):
        sizes.extend(sum(payload.sent_rows) * payload.row_bytes for payload in payloads)
        return start(operation, payloads)

    transport.start = recording
    return sizes


def record_votes(comm):
    """The operation of each later vote that this thread takes."""
    control, operations = comm._job.channel.control, []
    vote = control.vote

    def recording(operation, ballot, timeout):
        operations.append(operation)
        return vote(operation, ballot, timeout)

    control.vote = recording
    return operations


def on_hosts(hosts):
    """Makes `init` take rank r for one on the host hosts[r]."""
    if hosts is None:
        return contextlib.nullcontext()
    return mock.patch.object(
        bootstrap, "host_identity", return_value=hosts[int(os.environ["RANK"])]
    )


def _run_test(test, backend, count, arguments):
    hosts = arguments.get("hosts")
    frozen.freeze_new_imports()
    torch.manual_seed(0)
    if "place" in arguments and arguments["place"].memory_type == "hierarchy" and hosts is None:
        hosts = "abab" if count > 2 else "aa"
    try:
        # WholeGraph's API sets RANK and WORLD_SIZE, which the next test must not inherit.
        with (
            mock.patch.dict(os.environ),
            on_hosts(hosts),
            ws.init(device=device_for(backend), timeout=60) as comm,
        ):
            assert comm.size == count
            return test(comm=comm, **arguments)
    except pytest.fail.Exception as failure:  # not an Exception, so it would not travel
        raise AssertionError(str(failure)) from failure
    except pytest.skip.Exception as skip:  # nor would this, and pytest knows unittest's too
        raise unittest.SkipTest(skip.msg) from skip
    finally:
        ws.finalize()  # a test may have started anew


class RankPool:
    def __init__(self):
        self._jobs = {}

    def run(self, test, backend, count, /, **arguments):
        """The results of `test(comm, **arguments)` by rank."""
        if count not in self._jobs:
            self._jobs[count] = ForkedRanks(count)
        try:
            return self._jobs[count].run(_run_test, test, backend, count, arguments, limit=200)
        except BaseException:
            if count > 1 or not self._jobs[count].ready:  # one rank has no peers to be at odds with
                self._jobs.pop(count).close()
            raise

    def close(self):
        """Later tests get new ranks."""
        while self._jobs:
            self._jobs.popitem()[1].close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
