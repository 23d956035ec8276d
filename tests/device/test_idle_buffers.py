"""A host's ranks keep only a share of its memory in idle buffers."""

from unittest import mock

import pytest
import torch

import wholestore as ws
from wholestore.bindings import memory
from wholestore.device import host
from wholestore.device.limits import host_memory_size

MIB = 2**20


def test_the_hosts_size_is_that_of_its_tightest_cgroup(tmp_path):
    assert host_memory_size(tmp_path) is None
    (tmp_path / "meminfo").write_text("MemTotal: 8192 kB\nMemAvailable: 5 kB\n")
    assert host_memory_size(tmp_path) == 8 * MIB
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/task/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text(f"{3 * MIB}\n")
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("0::/job/task\n")
    (tmp_path / "self/mountinfo").write_text(f"1 1 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    assert host_memory_size(tmp_path) == 3 * MIB


@pytest.mark.backends("cpu")
def test_the_ranks_of_a_host_share_an_eighth_of_it(comm):
    ws.finalize()
    with mock.patch.object(host, "host_memory_size", return_value=8 * 11 * MIB):
        comm = ws.init(device="cpu")
    results = [host.host_empty([MIB], torch.uint8) for _ in range(20)]
    del results
    host.host_empty([12 * MIB], torch.uint8)  # too large to keep, and no reason to drop the others
    kept = list(iter(lambda: memory.reuse_buffer(MIB), None))
    assert len(kept) == 8 // comm.size  # each has room for a quarter more
    assert memory.reuse_buffer(12 * MIB) is None
