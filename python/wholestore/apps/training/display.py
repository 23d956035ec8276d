"""Showing how far a run is: a bar on a terminal, and a line for each epoch in a log."""

import sys
from typing import Self

from tqdm import tqdm


class Display:
    def __init__(self, shown: bool, title: str, done: int, total: int | None) -> None:
        """`done` and `total` are in steps."""
        live = shown and sys.stderr.isatty()
        self._in_lines = shown and not live
        self._bar = tqdm(desc=title, initial=done, total=total, unit="step", disable=not live)
        self.say(f"Training on {title}, from step {done + 1:,}")

    def end_step(self) -> None:
        self._bar.update()

    def end_epoch(self, status: str) -> None:
        self._bar.set_postfix_str(status, refresh=False)
        self.say(status)

    def say(self, line: str) -> None:
        """In a log alone."""
        if self._in_lines:
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
