"""Making batches ahead of their use."""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future

from wholestore.comm.job import Job
from wholestore.comm.work_thread import Result
from wholestore.table.table import Table


def can_prefetch(job: Job, table: Table) -> bool:
    """Only `job` has a connection for its prefetch. Another's votes would mix with the caller's."""
    return table.job is job or not table.exchanges


def prefetched(
    job: Job,
    operation: str,
    loads: Iterable[Callable[[], Result]],
    tensors_of: Callable[[Result], list[object]],
    depth: int,
    collective: bool,
) -> Generator[Result, None, None]:
    """The results of `loads`, of which `depth` are under way while the caller has one."""
    if depth == 0:
        yield from (load() for load in loads)
        return
    background, prefetcher = job.background, job.runtime.prefetcher()
    series = background.new_series() if collective else None
    pending: deque[Future[Callable[[], Result]]] = deque()

    def run(load: Callable[[], Result]) -> Callable[[], Result]:
        return prefetcher(load, tensors_of)

    try:
        for load in loads:
            pending.append(background.submit(operation, functools.partial(run, load), series))
            if len(pending) > depth:
                yield pending.popleft().result()()
        while pending:
            yield pending.popleft().result()()
    finally:
        # Collective work runs to its end, since other ranks may have begun it.
        for future in () if collective else pending:
            future.cancel()
