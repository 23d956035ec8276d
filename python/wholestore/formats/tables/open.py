"""Opening files as a table. pyarrow is imported only then."""

from collections.abc import Callable, Sequence
from pathlib import Path

from wholestore.errors import InvalidValueError
from wholestore.formats.open import marked_format
from wholestore.formats.source import naming_part
from wholestore.formats.tables.table import FileTable, TextOptions


def format_of_parts(paths: Sequence[Path]) -> str | None:
    """None for text."""
    formats = {}
    for path in paths:
        with naming_part(path, paths):
            formats[marked_format(path)] = path
    if len(formats) > 1:
        listed = " and ".join(f"{path.name} is {kind or 'text'}" for kind, path in formats.items())
        raise InvalidValueError(f"the parts disagree: {listed}")
    return next(iter(formats))


def open_table(
    paths: Sequence[Path],
    options: TextOptions,
    is_header: Callable[[list[str], list[list[str]]], bool] = lambda *_: False,
    words: bool = False,
) -> FileTable:
    """Text or Parquet.

    `is_header` is asked about the first row of text, and given the others, where no column holds
    numbers. With `words`, numbers in a column say nothing of a word above them.
    """
    if format_of_parts(paths) == "Parquet":
        from wholestore.formats.tables.parquet import ParquetTable

        options.refuse("Parquet")
        return ParquetTable(paths)
    from wholestore.formats.tables.text import TextTable

    return TextTable(paths, options, is_header, words)
