"""What a process holds, and running the command line."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest


def segment_bytes(name="wholestore"):
    """The bytes of this process's mappings of segments."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines if f"/memfd:{name}" in line)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def open_files():
    """What each descriptor leads to."""
    links = []
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(entry))
    return links


def table_descriptors():
    """Those of the kinds that making a table opens. gloo closes its own when it sees fit."""
    memory_files = sum("memfd:" in link for link in open_files())
    return memory_files, len(psutil.Process().net_connections("unix"))


def kilobytes(path, field):
    lines = Path(path).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def left_in_dev_shm(before):
    """The files that are not among those before. Those of a test that runs beside this one go."""
    new, deadline = set(os.listdir("/dev/shm")) - set(before), time.monotonic() + 90
    while new and time.monotonic() < deadline:
        time.sleep(0.2)
        new &= set(os.listdir("/dev/shm"))
    return new


def fork(work):
    """The id of a child that does the work and ends."""
    if (child := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    return child


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, check=False, **options
    )


def torchrun(ranks, *arguments):
    launcher = ("-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    return python(*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *arguments)


def in_small_file_system(folder, *command):
    """Runs the command with 64 MB at `folder`, in a mount namespace of its own."""
    script = 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", script, folder]
    if (
        not shutil.which("unshare")
        or subprocess.run([*inside, "true"], capture_output=True).returncode
    ):
        pytest.skip("this process may not make a mount namespace")
    return subprocess.run([*inside, *command], capture_output=True, text=True, timeout=120)


class MemoryPeak:
    """`extra` is the most bytes that the process held in the block, beyond those at its start."""

    def __enter__(self):
        Path("/proc/self/clear_refs").write_text("5")
        self._start = kilobytes("/proc/self/status", "VmRSS")
        return self

    def __exit__(self, *error):
        self.extra = 1024 * (kilobytes("/proc/self/status", "VmHWM") - self._start)
