"""Finding the other ranks from the variables of torchrun, mpiexec or srun, and meeting them."""

import json
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from wholestore.comm.roll_call import ranks_text
from wholestore.errors import CommunicationError, DeadlineError

LOOPBACK = "127.0.0.1"

_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_SLURM_PORTS = range(20000, 30000)  # below the ports that Linux hands out by itself
_SLURM_INTERACTIVE_STEP = str(0xFFFFFFFA)  # the shell of salloc
_LOCAL_SIZE_VARIABLES = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"


class Meeting(NamedTuple):
    store: dist.Store
    rank: int
    size: int
    more_hosts: bool = False  # whether a later job of these processes may include others


class Launcher(NamedTuple):
    rank: int
    size: int
    connect: Callable[[int, int, timedelta], dist.Store]


def find_launcher() -> Launcher | None:
    """torchrun's variables come first, since it may itself run under one of the others."""
    if torchrun := _place("RANK", "WORLD_SIZE"):
        return Launcher(*torchrun, _torchrun_store)
    # A batch script has SLURM_PROCID too, but no step.
    slurm = None if _in_slurms_shell() else _place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    for names in _MPI_VARIABLES:
        # srun may set MPI's variables, and mpiexec may start its helpers through srun.
        if (mpi := _place(*names)) and mpi != slurm:
            return Launcher(*mpi, _mpi_store)
    return Launcher(*slurm, _slurm_store) if slurm else None


_stores: dict[object, dist.Store] = {}


def launchers_meeting(limit: timedelta) -> Meeting:
    launcher = find_launcher()
    if launcher is None or launcher.size == 1:
        return Meeting(dist.HashStore(), 0, 1)
    # Kept for later inits: rank 0 may be its server, and a slower rank may still be using it.
    key = launcher, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if key not in _stores:
        _stores[key] = launcher.connect(launcher.rank, launcher.size, limit)
    _stores[key].set_timeout(limit)
    return Meeting(_stores[key], launcher.rank, launcher.size)


def serve_store(host: str, port: int = 0) -> dist.TCPStore:
    """For ranks that reach this process as `host`. For one host it listens on no network."""
    if host != LOOPBACK:
        return dist.TCPStore(host, port, None, True, wait_for_workers=False)
    listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
    tenant, port = port != 0, listener.getsockname()[1]
    # As a tenant, torch's own `init_process_group` can use the port later.
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=tenant,
        master_listen_fd=listener.detach(),
    )


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as "rack[2-3]-gpu[07-12,15],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _place(rank: str, size: str) -> tuple[int, int] | None:
    if rank not in os.environ or size not in os.environ:
        return None
    given = os.environ[rank], os.environ[size]
    if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
        raise CommunicationError(f"init: {rank}={given[0]} is no rank of {size}={given[1]}")
    return int(given[0]), int(given[1])


def _in_slurms_shell() -> bool:
    """Whether this process was typed into the shell of `salloc` or `srun --pty`, and is no task.

    Tasks that srun starts from that shell inherit SLURM_PTY_PORT, but have no terminal.
    """
    variable = os.environ.get
    if variable("SLURM_STEP_ID") == _SLURM_INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in os.environ or variable("SLURM_PROCID") != "0":
        return False
    if variable("SLURM_TASK_PID") == str(os.getpid()):  # srun --pty python
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))  # which redirections and nohup leave alone
    except OSError:
        return os.isatty(0)
    return True


def _master_host(size: int) -> str:
    """MASTER_ADDR, or loopback where the launcher says that all ranks are on this host."""
    here = next((os.environ[name] for name in _LOCAL_SIZE_VARIABLES if name in os.environ), None)
    host = os.environ["MASTER_ADDR"]
    return LOOPBACK if here == str(size) or (here is None and host == "localhost") else host


def _torchrun_store(rank: int, size: int, limit: timedelta) -> dist.Store:
    variable = os.environ.get
    served_by_rank_0 = variable("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if served_by_rank_0 and variable("MASTER_ADDR") and variable("MASTER_PORT"):
        one_host = int(variable("LOCAL_WORLD_SIZE", size)) == size
        if one_host and _master_host(size) == LOOPBACK:
            with suppress(OSError):  # an earlier store of torch's has the port, and can share it
                return _store_at(LOOPBACK, int(os.environ["MASTER_PORT"]), rank, limit)
    store: dist.Store = next(dist.rendezvous("env://", timeout=limit))[0]
    return store


def _store_at(host: str, port: int, rank: int, limit: timedelta) -> dist.Store:
    return serve_store(host, port) if rank == 0 else dist.TCPStore(host, port, timeout=limit)


def _slurm_store(rank: int, size: int, limit: timedelta) -> dist.Store:
    variable = os.environ.get
    host = LOOPBACK
    if variable("SLURM_STEP_NUM_NODES") != "1":
        host = variable("MASTER_ADDR") or first_host(os.environ["SLURM_STEP_NODELIST"])
    step = 97 * int(variable("SLURM_JOB_ID", "0")) + int(variable("SLURM_STEP_ID", "0"))
    port = int(variable("MASTER_PORT", _SLURM_PORTS[step % len(_SLURM_PORTS)]))
    return _store_at(host, port, rank, limit)


def _mpi_store(rank: int, size: int, limit: timedelta) -> dist.Store:
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return _store_at(_master_host(size), int(os.environ["MASTER_PORT"]), rank, limit)
    try:
        from mpi4py.MPI import COMM_WORLD
    except (ImportError, RuntimeError) as error:
        raise CommunicationError(
            f"init: under mpiexec, install mpi4py or set MASTER_ADDR and MASTER_PORT ({error})"
        ) from error
    if COMM_WORLD.size != size:
        raise CommunicationError(
            f"init: mpiexec started {size} ranks, but mpi4py sees {COMM_WORLD.size}; it was built "
            "for another MPI. Install one that fits, or set MASTER_ADDR and MASTER_PORT"
        )
    hosts = COMM_WORLD.allgather(socket.gethostname())
    host = LOOPBACK if len(set(hosts)) == 1 else os.environ.get("MASTER_ADDR", hosts[0])
    server = serve_store(host) if rank == 0 else None
    port = COMM_WORLD.bcast(server and server.port)
    return server or dist.TCPStore(host, port, timeout=limit)


def fresh_store(meeting: Meeting, timeout: float) -> dist.Store:
    """Keys that no earlier init has used. Rank 0 offers a name, and every rank signs under it.

    A launcher's store outlives an init, and under torchrun the processes too. Counting inits would
    not do: a rank may have died before its own, and torchrun's restart count differs between hosts.
    """
    root, rank, size = dist.PrefixStore("wholestore", meeting.store), meeting.rank, meeting.size
    if rank == 0:
        root.set("offer", secrets.token_hex(8))
    start, name, signed = time.monotonic(), None, False
    while True:
        if root.check(["offer"]) and (offer := root.get("offer").decode()) != name:
            # An earlier init signed an offer that is stale, or else that offer was never opened.
            name, signed = offer, root.add(f"{offer}/signed/{rank}", 1) == 1
        if rank == 0 and root.check([f"{name}/signed/{other}" for other in range(size)]):
            root.set(f"{name}/open", "")
        if signed and root.check([f"{name}/open"]):
            return dist.PrefixStore(f"{name}/keys", root)
        if (waited := time.monotonic() - start) > timeout:
            missing = [r for r in range(size) if not root.check([f"{name}/signed/{r}"])]
            raise _overdue(missing if signed else [0], timeout)
        _pause(waited)


def share_through_store(
    store: dist.Store, rank: int, size: int, value: object, timeout: float
) -> list[Any]:
    """Every rank's value, as JSON carries it, for ranks that have no channel yet."""
    keys, start = [f"value/{other}" for other in range(size)], time.monotonic()
    store.set(keys[rank], json.dumps(value))
    arrived = store.add("arrived", 1)
    while arrived < size:
        if (waited := time.monotonic() - start) > timeout:
            raise _overdue([r for r, key in enumerate(keys) if not store.check([key])], timeout)
        _pause(waited)
        arrived = store.add("arrived", 0)
    return [json.loads(text) for text in store.multi_get(keys)]


def _pause(waited: float) -> None:
    time.sleep(min(0.05, 0.0005 + waited / 10))


def _overdue(missing: list[int], timeout: float) -> DeadlineError:
    return DeadlineError(
        f"init waited {timeout:g} s for {ranks_text(missing)}; every rank must call init(). If it "
        "is only slow, raise `timeout`"
    )
