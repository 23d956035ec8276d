"""Running a function as the ranks of a job, on the workers of a Dask cluster."""

import asyncio
import os
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist

from wholestore.checks import seconds
from wholestore.comm.communicator import init_at
from wholestore.comm.hosts import host_identity
from wholestore.comm.rendezvous import LOOPBACK, Meeting, serve_store
from wholestore.device.select import Device, why_no_cuda
from wholestore.errors import CommunicationError, Explaining, InvalidValueError
from wholestore.launching.launch import check_function
from wholestore.launching.ranks import is_consequence
from wholestore.launching.worker import portable

__all__ = ["run"]

Result = TypeVar("Result")

_servers: dict[int, dist.TCPStore] = {}  # on rank 0's worker, by port


def run(
    client: Any,
    fn: Callable[..., Result],
    *args: Any,
    workers: Iterable[str] | None = None,
    comms: Any = None,
    device: Device = None,
    timeout: float = 300.0,
) -> list[Result]:
    """Runs a function on Dask's workers, as the ranks of one job.

    Args:
        client: A `distributed.Client`, whose workers are each a process.
        fn: Is called as `fn(comm, *args)`. It may be a closure, or come from a notebook's cell.
        *args: Go to every rank.
        workers: The ranks' addresses, in order. By default all, sorted.
        comms: An initialised raft-dask `Comms`, which gives the ranks in place of `workers`.
        device: As for `init`, on each rank.
        timeout: The most seconds that a call waits for another rank.

    Returns:
        The results, by rank.

    Raises:
        Exception: That of the rank that failed, with its traceback as a note.
        CommunicationError: A worker was lost.
        InvalidValueError: Workers share a process, or are not the client's.

    Example:
        >>> dask.run(client, lambda comm: comm.rank)
        [0, 1]
    """
    with Explaining("dask.run"):
        check_function(fn)
        timeout, addresses = seconds("timeout", timeout), _choose_workers(client, workers, comms)
        found = client.run(_describe, workers=addresses)
        if len({process for process, _ in found.values()}) < len(addresses):
            raise InvalidValueError("each rank needs a process; start workers with processes=True")
        # dask-cuda gives each worker its own order of the GPUs, with the worker's own one first.
        own_first = len({gpus for _, gpus in found.values()}) > 1
        one_host = len({identity for (identity, _), _ in found.values()}) == 1
        more_hosts = len({urlsplit(address).hostname for address in client.nthreads()}) > 1
        host, port = client.run(_serve, one_host, workers=addresses[:1])[addresses[0]]
    try:
        options = host, port, device, own_first, more_hosts, timeout
        outcomes = client.run(
            _run_rank, fn, args, addresses, options, workers=addresses, on_error="return"
        )
    finally:
        client.run(_stop_serving, port, workers=addresses[:1], on_error="ignore")
    failures = []
    for rank, address in enumerate(addresses):
        if isinstance(lost := outcomes[address], BaseException):
            raise CommunicationError(f"dask.run: rank {rank} on {address} was lost") from lost
        _, error, text = outcomes[address]
        if error is not None:
            error.add_note(f"On rank {rank}:\n{text}")
            failures.append(error)
    if failures:
        raise min(failures, key=is_consequence)
    return [outcomes[address][0] for address in addresses]


def _choose_workers(client: Any, workers: Iterable[str] | None, comms: Any) -> list[str]:
    known = client.nthreads()  # scheduler_info() lists only the first few
    if comms is not None:
        if workers is not None or not comms.nccl_initialized:
            raise InvalidValueError("pass comms after its init(), and without workers")
        places = comms.worker_info(comms.worker_addresses)
        workers = sorted(comms.worker_addresses, key=lambda address: places[address]["rank"])
    addresses = sorted(known) if workers is None else list(workers)
    if not addresses or len(set(addresses) & set(known)) < len(addresses):
        raise InvalidValueError(
            f"the ranks must be distinct workers of {sorted(known)}, and not {addresses}"
        )
    return addresses


def _describe() -> tuple[tuple[str, int], str | None]:
    return (host_identity(), os.getpid()), os.environ.get("CUDA_VISIBLE_DEVICES")


def _serve(one_host: bool, dask_worker: Any) -> tuple[str, int]:
    host = LOOPBACK if one_host else dask_worker.ip
    server = serve_store(host)
    _servers[server.port] = server
    return host, server.port


def _stop_serving(port: int) -> None:
    _servers.pop(port, None)


async def _run_rank(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    addresses: list[str],
    options: tuple[str, int, Device, bool, bool, float],
    dask_worker: Any,
) -> tuple[Any, Exception | None, str]:
    """The result, or the error and its traceback."""
    host, port, device, own_first, more_hosts, timeout = options

    def work() -> tuple[Any, Exception | None, str]:
        try:
            store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
            rank = addresses.index(dask_worker.address)
            meeting = Meeting(store, rank, len(addresses), more_hosts)
            own_gpu = device in (None, "cuda") and own_first and not why_no_cuda()
            with init_at(meeting, "cuda:0" if own_gpu else device, timeout) as comm:
                return fn(comm, *args), None, ""
        except Exception as error:
            return None, portable(error), traceback.format_exc()

    # On the worker's own thread, it would hold up the heartbeats.
    with ThreadPoolExecutor(1, "wholestore") as thread:
        return await asyncio.get_running_loop().run_in_executor(thread, work)
