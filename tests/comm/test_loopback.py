"""A job on one host listens on no network."""

import json
import os
import shutil
import subprocess
import sys

import pytest

# In namespaces of its own, the host's name has the address of its network, as on a cluster.
ON_A_NETWORK = """
echo '10.77.0.9 box' >"$1" && hostname box && mount --bind "$1" /etc/hosts && ip link set lo up &&
ip link add v0 type veth peer name v1 && ip addr add 10.77.0.9/24 dev v0 && ip link set v0 up &&
ip link set v1 up && shift && exec "$@"
"""
JOBS = """
import json, os, psutil, torch.distributed as dist, wholestore as ws
from unittest import mock

def listening():
    return [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]

def job(**variables):
    with mock.patch.dict(os.environ, variables):
        before = dict(os.environ)
        with ws.init(device="cpu", timeout=60) as comm:
            groups = comm.split(0), dist.new_group()
            found = listening()
        assert os.environ == before
    return found

rank = str(int(os.fork() == 0))
srun = dict(SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="1")
mpi = dict(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="2")
by_hand = dict(RANK=rank, WORLD_SIZE="2", MASTER_PORT="29503")
found = {
    "alone": job(),
    "srun": job(**srun, MASTER_ADDR="box", MASTER_PORT="29501", GLOO_SOCKET_IFNAME="v0"),
    "mpiexec": job(**mpi, MASTER_ADDR="box", MASTER_PORT="29502"),
    "by hand": job(**by_hand, MASTER_ADDR="127.0.0.1"),
}
os.environ.update(by_hand, MASTER_ADDR="127.0.0.1")
dist.init_process_group("gloo")  # which must be able to share the store's port
found["torch"] = listening()
dist.barrier()
if rank == "0":
    print(json.dumps(found), flush=True)
os._exit(0)
"""


def test_a_job_on_one_host_listens_only_on_loopback(tmp_path):
    inside = "unshare", "--mount", "--net", "--uts", "sh", "-c", ON_A_NETWORK, "sh", tmp_path / "h"
    if not shutil.which("unshare") or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("this process may not make a network namespace")
    variables = {name: value for name, value in os.environ.items() if "IFNAME" not in name}
    command = *inside, sys.executable, "-c", JOBS
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert "10.77.0.9" in found.pop("torch")
    assert {name: {*hosts} for name, hosts in found.items()} == {n: {"127.0.0.1"} for n in found}
