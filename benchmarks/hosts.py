"""Hosts made of network namespaces, joined by veth pairs. This one's network is left alone."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from wholestore.comm.rendezvous import launchers_meeting

LINK = "eth0"


class UnavailableError(Exception):
    pass


class Host(NamedTuple):
    holder: int  # the process that keeps the namespace
    address: str

    def command(self, *words: object) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net", *map(str, words)]

    def run(self, line: str) -> None:
        subprocess.run(self.command(*line.split()), check=True, capture_output=True)

    def sent_bytes(self) -> int:
        lines = Path(f"/proc/{self.holder}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if f"{LINK}:" in line)

    def limit_rate(self, megabits: int) -> None:
        self.run(f"tc qdisc replace dev {LINK} root tbf rate {megabits}mbit burst 256k latency 1s")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For a main thread. Its new sockets and threads are on this host."""
        launchers_meeting(timedelta(seconds=60))  # its store cannot be reached from there
        setns, before = ctypes.CDLL(None).setns, os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        with open("/proc/self/ns/net") as home, open(f"/proc/{self.holder}/ns/net") as there:
            if setns(there.fileno(), 0) != 0:
                raise UnavailableError("this process may not enter a network namespace")
            os.environ["GLOO_SOCKET_IFNAME"] = LINK
            try:
                yield
            finally:
                os.environ["GLOO_SOCKET_IFNAME"] = before
                setns(home.fileno(), 0)


@contextmanager
def make_hosts(count: int) -> Iterator[list[Host]]:
    with ExitStack() as holders:
        try:
            switch, *hosts = (Host(_hold(holders), f"10.77.0.{n}") for n in range(count + 1))
            switch.run("ip link add switch up type bridge")
            for number, host in enumerate(hosts):
                switch.run(
                    f"ip link add port{number} type veth peer name {LINK} netns {host.holder}"
                )
                switch.run(f"ip link set port{number} master switch up")
                host.run(f"ip address add {host.address}/24 dev {LINK}")
                host.run(f"ip link set {LINK} up")
                host.run("ip link set lo up")
                # Packets overtake each other between cores. TCP would take them for lost, and
                # sending them again would add to the link's bytes.
                host.run("sysctl net.ipv4.tcp_sack=0 net.ipv4.tcp_reordering=300")
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or error
            raise UnavailableError(f"cannot make hosts of network namespaces: {cause!r}") from error
        yield hosts


def _hold(holders: ExitStack) -> int:
    """The process ends when its input does, so with this one."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    pipe = subprocess.PIPE
    holder = holders.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe))
    assert holder.stdout is not None
    if not holder.stdout.readline():
        raise OSError(holder.communicate()[1].decode())
    return holder.pid
