"""Stops `wholestore train` with SIGTERM at random moments, and goes on each time.

    python ci/preempt.py COUNT [ARGUMENTS OF train]

It fails unless the report and the saved arrays come out as an unbroken run's, bit for bit. The
signal goes to the process group and to the parent alone, in turn. A run that finishes before all
signals are spent is compared, and another takes the rest.
"""

import argparse
import hashlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wholestore.device.select import why_no_cuda

STOPPED = 128 + signal.SIGTERM
MOST_RUNS = 5


class Command:
    """One start of `train`, in a process group of its own."""

    def __init__(self, arguments: list[str], folder: Path) -> None:
        line = [sys.executable, "-m", "wholestore", "train", *arguments, "--json"]
        self._folder, self.lines = folder, list[str]()
        self._process = subprocess.Popen(
            [*line, f"--output={folder}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )

    def milestones(self) -> Iterator[int | None]:
        """None when training begins, and then the number of each epoch as it ends."""
        assert self._process.stdout is not None
        for line in self._process.stdout:
            self.lines.append(line)
            if found := re.match(r"Training on |epoch (\d+):", line):
                yield int(found[1]) if found[1] else None

    def stop(self, whole_group: bool) -> None:
        with suppress(ProcessLookupError):
            (os.killpg if whole_group else os.kill)(self._process.pid, signal.SIGTERM)

    def outcome(self) -> dict[str, Any] | None:
        """All that must not depend on the stops, or None if the run is not finished."""
        list(self.milestones())
        status, said = self._process.wait(), "".join(self.lines)
        if status == STOPPED and "stopped by SIGTERM" in said:
            return None
        # A signal that comes after training is over ends the process as it would any other.
        if status == -signal.SIGTERM and self._was_testing():
            return None
        if status != 0:
            sys.exit(f"{said}\ntrain ended with status {status}")
        report = json.loads(next(line for line in self.lines if line.startswith("{")))
        found = {k: v for k, v in report.items() if not k.endswith(("_seconds", "_hit_rate"))}
        for name in ("best", "latest"):
            files = sorted((self._folder / name).rglob("*.safetensors"))
            if not files:
                sys.exit(f"{self._folder / name} holds no arrays")
            found[name] = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        return found

    def _was_testing(self) -> bool:
        return any(line.startswith("Testing ") for line in self.lines)


def run_unbroken(arguments: list[str], folder: Path) -> tuple[dict[str, Any], int, float]:
    """Its outcome, its epochs, and the mean seconds of one."""
    command = Command(arguments, folder)
    times = [time.monotonic() for _ in command.milestones()]
    if (outcome := command.outcome()) is None:
        sys.exit("the unbroken run was stopped")
    return outcome, len(times) - 1, (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("count", type=int, help="how many times to stop it")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of train")
    options = parser.parse_args()
    arguments = options.arguments + ["--deterministic"] * (not why_no_cuda())
    draws, stops = random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        expected, epochs, seconds = run_unbroken(arguments, Path(scratch, "unbroken"))
        for run in range(MOST_RUNS):
            # In epochs from the start. The last one is spared, as the signal might come too late.
            moments = sorted(draws.uniform(0, epochs - 1) for _ in range(options.count - stops))
            outcome, done = None, 0
            while outcome is None:
                command = Command(arguments, Path(scratch, f"run{run}"))
                for epoch in command.milestones() if moments else ():
                    if (done := epoch or done) >= int(moments[0]):
                        time.sleep(moments.pop(0) % 1 * seconds)
                        command.stop(whole_group=stops % 2 == 0)
                        break
                outcome = command.outcome()
                if said := [line for line in command.lines if "stopped by SIGTERM" in line]:
                    stops += 1
                    print(f"{stops}: {said[0].partition(', which')[0]}", flush=True)
            if different := [name for name in expected if outcome[name] != expected[name]]:
                both = (f"{name}: {outcome[name]} and {expected[name]}" for name in different)
                sys.exit("\n".join(["The stopped run and the unbroken one differ in", *both]))
            if stops >= options.count:
                print(f"After {stops} stops, all is as in an unbroken run of {epochs} epochs.")
                return
    sys.exit(f"only {stops} of the signals came before the end; pass more --epochs")


if __name__ == "__main__":
    main()
