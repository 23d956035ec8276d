"""Several array files as the parts of one table."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wholestore.errors import InvalidValueError
from wholestore.formats.open import ReadOptions, keys_of, marked_format, open_array, open_source
from wholestore.formats.source import Source, choose_key, naming
from wholestore.formats.torch_files import SafetensorsFile

_log = logging.getLogger("wholestore")


def open_sources(paths: list[Path], options: ReadOptions) -> list[Source]:
    if isinstance(key := options.key, str) and "*" in key and options == ReadOptions(key):
        return open_matching(paths, key)
    if len(paths) > 1 and options.file_dtype is None:
        paths = _holding_one_array(paths, options.key)
    return [open_source(path, options) for path in paths]


def open_matching(paths: list[Path], pattern: str, single_numbers: bool = False) -> list[Source]:
    """The arrays whose names match, with `*` for any text, in the order of their numbers."""
    matches = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL).fullmatch
    found: list[Source] = []
    held: list[str] = []
    for path in paths:
        with naming(path):
            file = SafetensorsFile(path) if marked_format(path) == "safetensors" else None
            names = file.keys if file else keys_of(path) or []
            for name in [pattern] if pattern in names else filter(matches, names):
                if file:
                    found.append(file.source(name, single_numbers))
                else:
                    found.append(replace(open_array(path, ReadOptions(name)), name=name))
        held += names
    if not found:
        with naming(paths[0] if len(paths) == 1 else f"{paths[0]} and the other files"):
            choose_key(held, pattern)
    return found if len({source.name for source in found}) == 1 else _by_number(found, paths)


def _by_number(sources: list[Source], paths: list[Path]) -> list[Source]:
    """The parts of one table differ in one number, which counts without a gap."""
    pieces = [re.split(r"([0-9]+)", source.name) for source in sources]
    for one, other in itertools.pairwise(pieces):
        if one[::2] != other[::2]:
            raise _several_tables("".join(one), "".join(other))
    counting = [i for i in range(1, len(pieces[0]), 2) if len({p[i] for p in pieces}) > 1]
    if len(counting) > 1:
        other = next(p for p in pieces if p[counting[0]] != pieces[0][counting[0]])
        raise _several_tables(sources[0].name, "".join(other))
    numbers = [int(piece[counting[0]]) for piece in pieces]
    ordered = sorted(zip(numbers, sources, strict=True), key=lambda pair: pair[0])
    # Parts may count from 1, unless the file with part 0 may be among those that are missing.
    totals = [int(total) for path in paths for total in re.findall(r"-of-([0-9]+)\.", path.name)]
    first = int(ordered[0][0] > 0 and max(totals, default=0) <= len(paths))
    for expected, (number, source) in enumerate(ordered, first):
        if number < expected:
            before = ordered[expected - first - 1][1]
            raise InvalidValueError(f"part {number} is both {before.title} and {source.title}")
        if number > expected:
            raise InvalidValueError(
                f"part {expected} should come before {source.name}, but none of the {len(paths)} "
                "files holds it; pass all of them"
            )
    return [source for _, source in ordered]


def _several_tables(one: str, other: str) -> InvalidValueError:
    return InvalidValueError(
        f"both {one} and {other} match, which are no parts of one table, since those differ in "
        "one number only; spell out more of the name"
    )


def check_alike(sources: Sequence[Source]) -> Source:
    """The first part with rows, which all others with rows must be like."""
    filled = [source for source in sources if source.shape[0] > 0] or sources[:1]
    for source in filled:
        if source.describe_rows() != filled[0].describe_rows():
            raise InvalidValueError(
                f"the parts disagree: {source.title} has {source.describe_rows()}, but "
                f"{filled[0].title} has {filled[0].describe_rows()}"
            )
    return filled[0]


def _holding_one_array(paths: list[Path], key: str | None) -> list[Path]:
    """The shards of a model each hold other arrays, and are no parts of one."""
    keys = []
    for path in paths:
        with naming(path):
            keys.append(keys_of(path) or [])
    if key is not None:
        holders = [path for path, held in zip(paths, keys, strict=True) if key in held]
        return holders if len(holders) == 1 and all(keys) else paths
    names = list(dict.fromkeys(held[0] for held in keys if len(held) == 1))
    if len(names) > 1:
        found = f"the files hold different arrays, {', '.join(map(repr, names[:20]))}"
        if len({re.sub(r"\d+", "", name) for name in names}) > 1:
            raise InvalidValueError(f"{found}; choose one with key=")
        _log.warning("%s, whose rows were joined; to read only one, choose it with key=", found)
    return paths
