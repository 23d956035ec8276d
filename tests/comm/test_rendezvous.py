"""Starting under mpiexec, srun and Dask."""

import fcntl
import os
import socket
import subprocess
import sys
import termios
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import wholestore as ws
from support.forked import ForkedRanks
from wholestore.comm.rendezvous import find_launcher, first_host
from wholestore.integrations import dask


def test_under_mpiexec():
    tests, mpiexec = (
        Path(__file__).with_name("under_mpiexec"),
        Path(sys.executable).with_name("mpiexec"),
    )
    options = (
        "-q",
        "--with-mpi",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
    )
    command = mpiexec, "-n", "2", sys.executable, "-m", "pytest", *options, tests / "mpi_ranks.py"
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.count("1 passed")) == (0, 2), done.stdout + done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def with_variables(variables):
    """Starts as if only that launcher had set its variables."""
    rank = os.environ["RANK"]
    given = {name: value.format(rank=rank) for name, value in variables.items()}
    with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "lo", **given}, clear=True):
        for _ in range(2):
            with ws.init(device="cpu", timeout=30) as comm:
                ranks = ws.from_local(comm, torch.tensor([int(rank)]))[:].tolist()
    return ranks


def test_from_the_variables_of_srun_and_of_open_mpi():
    step = {"SLURM_PROCID": "{rank}", "SLURM_NTASKS": "2", "SLURM_JOB_ID": str(os.getpid())}
    srun = step | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "1"}
    two_hosts = {
        "SLURM_STEP_ID": "1",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    pmi = {"PMI_RANK": "{rank}", "PMI_SIZE": "2"}
    open_mpi = {"OMPI_COMM_WORLD_RANK": "{rank}", "OMPI_COMM_WORLD_SIZE": "2"}
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ForkedRanks(2) as ranks:
        ranks.run(os.setsid)  # a task has no terminal
        for variables in (
            srun,
            srun | {"SLURM_PTY_PORT": "1"},
            srun | two_hosts | pmi,
            open_mpi | master,
        ):
            assert ranks.run(with_variables, variables, limit=60) == [[0, 1]] * 2
        assert ranks.run(with_variables, step, limit=60) == [[0], [1]]  # a batch script


def job_sizes_in_and_from_slurms_shell():
    def size(**variables):
        step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0"}
        with mock.patch.dict(os.environ, step | {"SLURM_PTY_PORT": "1"} | variables, clear=True):
            return launcher.size if (launcher := find_launcher()) else 1

    os.setsid()
    sizes = {"task": size(), "salloc's shell": size(SLURM_STEP_ID="4294967290")}
    _, terminal = os.openpty()
    os.dup2(terminal, 1)
    sizes["task of srun --unbuffered"] = size()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    sizes["shell of srun --pty"] = size(SLURM_TASK_PID=str(os.getppid()))
    sizes["task of srun --pty"] = size(SLURM_TASK_PID=str(os.getpid()))
    return sizes


def test_sruns_tasks_form_a_job_and_what_is_typed_into_its_shell_is_alone():
    with ForkedRanks(1) as ranks:
        [sizes] = ranks.run(job_sizes_in_and_from_slurms_shell, limit=60)
    assert sizes == {name: 4 if name.startswith("task") else 1 for name in sizes}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu7", "gpu7"), ("n[007-9,12],m1", "n007"), ("a,b[1-2]", "a"), ("r[2,4]-g[01-8]", "r2-g01")],
)
def test_the_first_of_slurms_hosts(nodes, first):
    assert first_host(nodes) == first


def test_bad_variables_are_refused_at_once(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    for size, text in (("2", "RANK=2 is no rank of WORLD_SIZE=2"), ("65537", "at most 65536")):
        monkeypatch.setenv("WORLD_SIZE", size)
        with pytest.raises(ws.WholeStoreError, match=text):
            ws.init()
    monkeypatch.delenv("RANK")
    assert find_launcher() is None
    for start in (lambda count: ws.launch(print, count), ws.Cluster):
        with pytest.raises(ValueError, match="nprocs must be at most 1024"):
            start(1025)


def test_on_a_dask_cluster(monkeypatch):
    from distributed import Client, LocalCluster

    def share_ids(comm, fails=None):
        if comm.rank == fails:
            raise KeyError("the cause")
        return ws.from_local(comm, torch.tensor([os.getpid()]))[:].tolist()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        processes = dict(sorted(client.run(os.getpid).items()))
        assert dask.run(client, share_ids, device="cpu") == [list(processes.values())] * 2
        with pytest.raises(KeyError, match="the cause") as raised:
            dask.run(client, share_ids, 1, device="cpu")
        assert "On rank 1" in raised.value.__notes__[0]

        # raft-dask needs GPUs, so this has the three members that we read of its Comms.
        places = {address: {"rank": 1 - i} for i, address in enumerate(processes)}
        comms = types.SimpleNamespace(
            nccl_initialized=True, worker_addresses=list(processes), worker_info=lambda _: places
        )
        found = dask.run(client, share_ids, comms=comms, device="cpu")
        assert found == [list(processes.values())[::-1]] * 2
        with pytest.raises(ValueError, match="distinct workers"):
            dask.run(client, share_ids, workers=[*processes] * 2)
        with pytest.raises(ws.CommunicationError, match=r"rank 1 .* was lost"):
            dask.run(
                client, lambda comm: os._exit(1) if comm.rank else comm.barrier(), device="cpu"
            )
