"""The NCCL communicators of a job, on the simulated GPU."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.cuda import nccl

import wholestore as ws
from support import simulator
from support.forked import ForkedRanks
from support.ranks import gathered
from support.values import random_ids, random_rows
from wholestore.device.cuda import CudaRuntime


@pytest.mark.skipif(not simulator.ACTIVE, reason="`make test-simulated` runs it")
def test_a_split_may_leave_out_a_rank_of_a_group_that_is_bound_to_its_gpu(monkeypatch):
    def split_off_two():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl", device_id=device)
        with ws.init(timeout=60) as comm:
            total, pair = torch.ones(1, device=device), comm.split(0 if comm.rank < 2 else None)
            if pair is not None:
                dist.all_reduce(total, group=pair.group)
            total = total.item()
        dist.destroy_process_group()
        return total

    monkeypatch.setenv("WHOLESTORE_SIMULATOR_GPUS", "3")
    with ForkedRanks(3) as ranks:
        assert ranks.run(split_off_two, limit=200) == [2, 2, 1]


@pytest.mark.ranks(2)
@pytest.mark.backends("simulated")
def test_a_collective_prefetch_has_a_communicator_of_its_own(comm):
    if len(set(gathered(comm, comm.device))) == 1:
        return  # ranks that share a GPU use no NCCL
    options = {"memory_type": "distributed", "memory_location": "cuda"}
    graph = ws.Graph.from_edges(comm, *random_ids(50, 600, seed=0).view(2, -1), **options)
    full = random_rows(50, 3)
    x, sampler = ws.from_tensor(comm, full, **options), ws.NeighborSampler(graph, [2])
    dist.all_reduce(torch.ones(1, device=comm.device), group=comm.group)
    for prefetch, made in [(0, 0), (2, 1), (2, 0)]:
        with simulator.counting() as counts:
            for batch in ws.NodeLoader(
                sampler, torch.arange(50), batch_size=8, prefetch=prefetch, features={"x": x}
            ):
                dist.all_reduce(torch.ones(1, device=comm.device), group=comm.group)
                assert batch.x.cpu().equal(full[batch.n_id.cpu()])
        assert counts.nccl_communicators == made


def communicators_at_init_and_for_prefetch(own_group=False, version=(2, 26, 0), **variables):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(nccl, "version", return_value=version),
    ):
        if own_group:
            dist.init_process_group("nccl")
        with simulator.counting() as at_init:
            comm = ws.init(timeout=60)
        with comm, simulator.counting() as for_prefetch:
            comm._job.background.connect("prefetch")
            settings = (
                os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT"),
                os.environ["NCCL_SOCKET_IFNAME"],
            )
        if own_group:
            dist.destroy_process_group()
    assert at_init.nccl_launches == 1
    assert for_prefetch.nccl_launches == for_prefetch.nccl_communicators
    return at_init.nccl_communicators, for_prefetch.nccl_communicators, *settings


@pytest.mark.skipif(not simulator.ACTIVE, reason="`make test-simulated` runs it")
def test_nccl_connects_at_once_and_has_two_communicators_only_if_it_orders_them(monkeypatch):
    def fail_to_connect():
        if os.environ["RANK"] == "1":
            mock.patch.object(CudaRuntime, "scratch", side_effect=MemoryError("full")).start()
        with pytest.raises(ws.OutOfMemoryError, match="init failed on rank 1"):
            ws.init(timeout=60)

    monkeypatch.setenv("WHOLESTORE_SIMULATOR_GPUS", "2")
    monkeypatch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)  # an earlier `init` here set it
    with ForkedRanks(2) as ranks:
        for options, expected in [
            ({}, (1, 1, "1", "=lo")),
            ({"own_group": True}, (1, 0, None, "=lo")),
            ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, (1, 0, "0", "=lo")),
            ({"version": (2, 25, 1)}, (1, 0, "1", "=lo")),
        ]:
            start = functools.partial(communicators_at_init_and_for_prefetch, **options)
            assert ranks.run(start, limit=200) == [expected] * 2, options
        ranks.run(fail_to_connect, limit=200)
