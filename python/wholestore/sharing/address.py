"""Where a server listens. The sockets are abstract, so a name ends with its process."""

import os
import re
from pathlib import Path

from wholestore.errors import InvalidTypeError, InvalidValueError

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"


def address_of(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidTypeError(f"the name must be a string, not {name!r}")
    if not re.fullmatch(_NAME, name):
        raise InvalidValueError(
            f"a name is 1 to 64 letters, digits, '_', '.' or '-', and starts with neither of the "
            f"last two, unlike {name!r}"
        )
    return f"\0{_prefix()}{name}"


def taken_names() -> list[str]:
    """This user's, including those of servers that are still loading."""
    sockets = Path("/proc/net/unix").read_text("latin-1")
    return sorted(set(re.findall(rf" @{_prefix()}({_NAME})$", sockets, re.MULTILINE)))


def _prefix() -> str:
    return f"wholestore/{os.geteuid()}/"
