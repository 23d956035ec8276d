"""Marks the collective calls that a rank repeats once it has run out of batches."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from wholestore.tracing import Arguments, Result


class Announcer(Protocol):
    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...


CONTINUED = ""  # in place of a name, for the rest of a call that has been announced

announcers: list[Announcer] = []  # one inside DDP's join(), and otherwise none


def announced(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not announcers:
                return function(*args, **kwargs)
            result: Result = announcers[-1].run(name, function, args, kwargs)
            return result

        return call

    return decorate
