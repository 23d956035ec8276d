"""Writing results as CSV, Parquet or .npy. The file takes its place whole, or not at all."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

import wholestore as ws
from wholestore.filesystem import replacing
from wholestore.formats.source import naming

_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z) *[-=+@\t\r\n]")  # a negative number is none


class NodeResults(NamedTuple):
    """The results of some nodes."""

    columns: dict[str, np.ndarray]  # of a table; one of two dimensions holds several values a row
    array: np.ndarray  # what an .npy file holds, with a row for each node


Write = Callable[[NodeResults], None]


def check_output(path: Path) -> None:
    with naming(path):
        if path.suffix.lower() not in _WRITERS:
            raise ws.InvalidValueError("its name must end in .csv, .parquet or .npy")
        if path.exists() and not path.is_file():
            raise ws.FileError("it is not a regular file")
        if not os.access(path.absolute().parent, os.W_OK):
            raise ws.FileError("its folder does not exist, or cannot be written to")


@contextmanager
def writing(path: Path, nodes: int) -> Iterator[Write]:
    with ExitStack() as stack:
        with naming(path):
            file = stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
        yield _WRITERS[path.suffix.lower()](file, nodes, stack)
        with naming(path):
            stack.close()


def _npy(file: IO[bytes], nodes: int, stack: ExitStack) -> Write:
    def write(results: NodeResults) -> None:
        if file.tell() == 0:
            header = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(results.array))
            header["shape"] = (nodes, *results.array.shape[1:])
            np.lib.format.write_array_header_1_0(file, header)
        file.write(results.array.tobytes())

    return write


def _csv(file: IO[bytes], nodes: int, stack: ExitStack) -> Write:
    text = stack.enter_context(io.TextIOWrapper(file, "utf-8", "surrogateescape", newline=""))
    writer, started = csv.writer(text), False

    def write(results: NodeResults) -> None:
        nonlocal started
        columns = {}
        for name, values in results.columns.items():
            if values.ndim == 1:
                columns[name] = _cells(values)
            else:
                columns |= {f"{name}_{i}": _cells(column) for i, column in enumerate(values.T)}
        writer.writerows([] if started else [list(columns)])
        writer.writerows(zip(*columns.values(), strict=True))
        started = True

    return write


def _cells(values: np.ndarray) -> list[Any]:
    """A spreadsheet shows text that begins with an apostrophe, and runs none of it."""
    if values.dtype.kind != "U":
        return list(values.astype(str).tolist())
    return ["'" * bool(_FORMULA.match(text)) + text for text in values.tolist()]


def _parquet(file: IO[bytes], nodes: int, stack: ExitStack) -> Write:
    import pyarrow as pa
    import pyarrow.parquet as pq

    writers: list[pq.ParquetWriter] = []

    def as_column(values: np.ndarray) -> pa.Array:
        if values.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        return pa.array(values)

    def write(results: NodeResults) -> None:
        table = pa.table({name: as_column(values) for name, values in results.columns.items()})
        if not writers:
            writers.append(stack.enter_context(pq.ParquetWriter(file, table.schema)))
        writers[0].write_table(table)

    return write


_WRITERS = {".csv": _csv, ".parquet": _parquet, ".npy": _npy}
