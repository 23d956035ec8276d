"""How much more memory the host, and each cgroup above this process, will give."""

import functools
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wholestore.checks import size_text
from wholestore.errors import OutOfMemoryError

PROC = Path("/proc")

# For each kind of cgroup file system: the files of the limit and the usage, and the prefix of the
# statistics that include descendants.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_UNLIMITED = 2**60


class Allowance(NamedTuple):
    """Free bytes under one limit. Ranks that report the same key draw on it together."""

    key: str
    name: str
    free: int

    def require(self, size: int) -> None:
        # Page tables and the process itself need some room too, or the OOM killer comes anyway.
        spare = 64 * 2**20 + size // 100
        if size > 0 and size + spare > self.free:
            kept = f", of which {spare // 2**20} MiB are kept spare" * (size <= self.free)
            raise OutOfMemoryError(
                f"asked for {size_text(size)}, but {self.name} has {size_text(self.free)} free"
                f"{kept}; free some memory, use a narrower "
                "dtype, or spread the data over more hosts or GPUs"
            )


@functools.cache
def boot_id() -> str:
    try:
        return (PROC / "sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def host_allowances(proc: Path = PROC) -> list[Allowance]:
    """The tightest first."""
    found = []
    available = _numbers(proc / "meminfo").get("MemAvailable:")
    if available is not None:
        found.append(Allowance(boot_id(), "the host", available * 1024))
    for kind, folder in _memory_cgroups(proc):
        limit_file, usage_file, prefix = _CGROUP_FILES[kind]
        try:
            limit = int((folder / limit_file).read_text())
            usage = int((folder / usage_file).read_text())
        except (OSError, ValueError):  # no memory controller here, or the limit is "max"
            continue
        if limit < _UNLIMITED:
            stat = _numbers(folder / "memory.stat")
            cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
            key = f"{boot_id()}/{folder.stat().st_ino}"
            name = f"the cgroup {folder}, limited to {size_text(limit)},"
            found.append(Allowance(key, name, max(0, limit - usage + cache)))
    return sorted(found, key=lambda allowance: allowance.free)


def host_memory_size(proc: Path = PROC) -> int | None:
    """The bytes of the host, or of the tightest cgroup above this process, if either is known."""
    total = _numbers(proc / "meminfo").get("MemTotal:")
    sizes = [] if total is None else [total * 1024]
    for kind, folder in _memory_cgroups(proc):
        with suppress(OSError, ValueError):
            sizes.append(int((folder / _CGROUP_FILES[kind][0]).read_text()))
    return min(sizes, default=None)


def require_host_memory(size: int) -> None:
    for allowance in host_allowances():
        allowance.require(size)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


def _numbers(path: Path) -> dict[str, int]:
    return {fields[0]: int(fields[1]) for fields in map(str.split, _lines(path))}


def _memory_cgroups(proc: Path) -> Iterator[tuple[str, Path]]:
    """This process's memory cgroup and its ancestors, as far up as they are mounted."""
    memberships = {}
    for line in _lines(proc / "self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = Path(path)
    for fields in map(str.split, _lines(proc / "self/mountinfo")):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind not in memberships or (kind == "cgroup" and "memory" not in options):
            continue
        root, mount, own = Path(fields[3]), Path(fields[4]), memberships[kind]
        below = own.relative_to(root) if own.is_relative_to(root) else Path()
        for part in (below, *below.parents):
            yield kind, mount / part
