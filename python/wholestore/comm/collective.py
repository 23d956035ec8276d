"""The decorator of a public collective function."""

import functools
from collections.abc import Callable
from typing import Any, cast

from wholestore.comm.communicator import job_of
from wholestore.tracing import Arguments, Result, traced


def collective(
    operation: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Traces a function whose first argument is `comm`, and runs it in that job's section."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(comm: Any, *arguments: Any, **options: Any) -> Result:
            with job_of(comm, operation).section(operation):
                return function(comm, *arguments, **options)

        return traced(operation)(cast("Callable[Arguments, Result]", call))

    return decorate
