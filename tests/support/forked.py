"""Ranks that start in milliseconds, as forks of one process that has imported torch and PyG."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from unittest import mock

import torch

from support import frozen, simulator
from wholestore.comm import channel
from wholestore.launching.ranks import Ranks
from wholestore.launching.worker import serve

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["wholestore", "pytest", "scipy.stats", "torch._dynamo", "torch_geometric.nn"]
)
_GPU_VARIABLES = {
    name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "WHOLESTORE_SIMULATOR_GPUS")
}


class _Fork(_forks.Process):
    """With as much of Popen's interface as `Ranks` uses."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self.exitcode


def _may_fork(environment):
    """An import may start a real driver, which a fork breaks, and makes torch count the GPUs."""
    same_gpus = all(environment.get(name) == value for name, value in _GPU_VARIABLES.items())
    return torch.version.cuda is None or (simulator.ACTIVE and same_gpus)


def _be_a_rank(parent, environment):
    frozen.freeze_all()
    # Other tests share the cores, so a rank that spins for long keeps the awaited one from running.
    mock.patch.object(channel, "_SPIN_SECONDS", 10e-6).start()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    multiprocessing.set_start_method(None, force=True)
    descriptor = os.dup(parent.fileno())
    parent.close()
    serve(descriptor)
    sys.stdout.flush()


class ForkedRanks(Ranks):
    def close(self):
        if "PYTHONFAULTHANDLER" in os.environ and not self.ready:  # they show where they wait
            for process in self.processes:
                if process.poll() is None:
                    os.kill(process.pid, signal.SIGABRT)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(1)
        super().close()

    def _spawn(self, environment):
        if not _may_fork(environment):
            return super()._spawn(environment)
        ours, theirs = _forks.Pipe()
        with theirs:
            process = _Fork(target=_be_a_rank, args=(theirs, environment))
            process.start()
        self.processes.append(process)
        self._pipes.append(ours)
