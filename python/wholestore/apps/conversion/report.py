"""What a conversion has to say, in the words of the command line."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import wholestore as ws

_VALUE = r"""'[^']*'|"[^"]*"|-?\d+"""
_OF_LABELS = {"label": "y-column", "kind": "y-kind"}


@dataclass
class ConversionReport:
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def describe(self, title: str, path: object, summary: str) -> None:
        first, *rest = summary.split("\n")
        self.lines += [f"{title}: {path} ({first})", *(f"  {line}" for line in rest)]

    def count(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def warn_of_unused(self, path: object, rows: int) -> None:
        if rows:
            self.warn(f"{path}: {rows:,} rows are of no node of the graph, and were left out")

    def warn_of_strangers(self, path: object, classes: Sequence[str]) -> None:
        if classes:
            self.warn(
                f"{path}: the run does not know {len(classes):,} of the classes, such as "
                f"{classes[0]!r}, so their rows get no label"
            )


def with_flags(prefix: str = "") -> AbstractContextManager[None]:
    return _reworded(lambda message: as_flags(message, prefix))


def with_settings() -> AbstractContextManager[None]:
    """For the tables of a TOML file."""

    def as_settings(message: str) -> str:
        message = message.replace("relabel='text'", "--text-ids")
        return re.sub(r"(?<=header=)(True|False)", lambda truth: truth[0].lower(), message)

    return _reworded(as_settings)


@contextmanager
def _reworded(reword: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except ws.WholeStoreError as error:
        raise type(error)(reword(str(error))) from error


def as_flags(message: str, prefix: str = "") -> str:
    """The readers' advice names arguments. Those for one file get its prefix, such as "x-"."""

    def flag(match: re.Match[str]) -> str:
        name = _OF_LABELS.get(match[1], prefix + match[1].replace("_", "-"))
        values = (v[1:-1] if v[0] in "'\"" else v for v in re.findall(_VALUE, match[2] or ""))
        return " ".join([f"--{name}", *map(shlex.quote, values)])

    for argument, text in {
        "relabel=True": "--relabel",
        "relabel='text'": "--text-ids",
        "header=True": f"--{prefix}header",
        "header=False": f"--no-{prefix}header",
    }.items():
        message = message.replace(argument, text)
    names = "columns|key|header|id|label|layout|weight|kind|separator|encoding|skip_rows|time_\\w+"
    values = rf"\((?:{_VALUE}), (?:{_VALUE})\)|{_VALUE}"
    message = re.sub(rf"(?<= )({names})=({values})?(?=\W|$)", flag, message)
    return re.sub(r"(?<=pass |omit )num_nodes\b", "--num-nodes", message)
