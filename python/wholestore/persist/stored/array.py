"""An array of a checkpoint. Like a table, it is its ids, its stored rows and its codec."""

import functools
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from wholestore.checks import whole_number
from wholestore.device.host import host_empty
from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidValueError
from wholestore.memory.row_format import RowFormat
from wholestore.persist.stored.data_files import DataFiles
from wholestore.persist.stored.ids import OwnIds, SavedIds
from wholestore.persist.stored.well_formed import checked_size, require
from wholestore.table.codecs import Codec, Plain, codec_for
from wholestore.table.copies import encoded
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.shards.file_rows import RowsOnDisk
from wholestore.table.table import RowBlock, Table

# What one incremental save changed in a table, by id: the mark `since`, and these lists of pieces.
HistoryStep = dict[str, Any]
EVENTS = ("written", "removed", "used")


class SavedArray(ABC):
    """A subclass knows how its rows lie in the files."""

    def __init__(self, name: str, entry: dict[str, Any], ids: SavedIds, data: DataFiles) -> None:
        self.name, self.entry, self.ids, self.data = name, entry, ids, data
        self.folder, self.count = data.folder, ids.count
        self.first_name: str = entry.get("same_as", name)  # of a table that was saved under several

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def codec(self) -> Codec:
        """A dtype that this torch lacks is refused only here, so the other arrays can be read."""
        name = self.entry["dtype"]
        if not isinstance(dtype := vars(torch).get(name), torch.dtype):
            raise InvalidValueError(f"{self} has the dtype {name}, which this torch lacks")
        stored = RowFormat(dtype, tuple(self.entry["shape"][1:]))
        if "codec" not in self.entry:
            return Plain(stored)
        saved = self.entry["codec"]
        codec = codec_for(saved["name"], RowFormat(torch.float32, tuple(saved["row_shape"])))
        if codec.stored != stored:
            raise InvalidValueError(f"the rows of {self} are not of the size of {codec.name}")
        return codec

    @property
    def dtype(self) -> torch.dtype:
        """Of its numbers, as is its `shape`."""
        return self.codec.decoded.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.entry["shape"][:1], *self.codec.decoded.shape

    def check(self) -> None:
        """Raises unless its entry is well formed."""
        self.check_rows(checked_size(self.name, self.entry["dtype"], self.entry["shape"]))
        listed = self.history_files() <= self.data.entries.keys()
        require(listed, f"the history of {self} lies in a file that is not listed")
        for step in self.history:
            require(isinstance(step["since"], str), f"a step of {self} has no mark")
        for piece in (pieces := self._history_pieces()):
            most = self.data.size(piece["ids"]["file"])
            whole_number(f"a count of {self}", piece["count"], 1, most)
        self.ids.check(pieces)
        if "codec" in self.entry:
            _ = self.codec

    # Its history.

    @property
    def history(self) -> list[HistoryStep]:
        steps: list[HistoryStep] = self.entry.get("history", [])
        return steps

    @functools.cached_property
    def mark(self) -> str:
        """Names its contents, since its files have random names and never change."""
        own = {field: value for field, value in self.entry.items() if field != "history"}
        text = json.dumps([own, *self.ids.marked()], separators=(",", ":"), sort_keys=True)
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    @property
    def marks(self) -> list[str]:
        """That from before each step, and then the present one."""
        return [*(step["since"] for step in self.history), self.mark]

    def history_files(self) -> set[str]:
        pieces = self._history_pieces()
        values = [piece["values"] for piece in pieces if "values" in piece]
        return {tensor["file"] for tensor in (*values, *(piece["ids"] for piece in pieces))}

    def _history_pieces(self) -> list[Any]:
        return [piece for step in self.history for event in EVENTS for piece in step[event]]

    # Its rows.

    @abstractmethod
    def files(self) -> set[str]:
        """Those that hold its rows."""

    def tensors(self) -> set[tuple[str, str]]:
        """The file and the key of those of its rows that lie in safetensors files."""
        return set()

    @abstractmethod
    def check_rows(self, size: int) -> None:
        """Raises unless its files hold each row once. The rows have `size` bytes in all."""

    @abstractmethod
    def read_stored(self, first: int, target: torch.Tensor) -> None:
        """Fills a contiguous tensor, on any device, with its stored rows from `first` on."""

    @abstractmethod
    def fill(self, table: Table, own: OwnIds) -> None:
        """Stores those rows in a table that has a slot for each."""

    @abstractmethod
    def open(self) -> RowsOnDisk:
        """For a table that reads them from the files, also once a later save has removed those."""

    def read(self, first: int, target: torch.Tensor) -> None:
        """`read_stored`, but of its numbers."""
        if (codec := self.codec).name is None:
            return self.read_stored(first, target)
        step = rows_per_chunk(codec.decoded.size)
        for done in range(0, len(target), step):
            piece = target[done : done + step]
            stored = self.stored_span(range(first + done, first + done + len(piece)))
            piece.copy_(codec.numbers(cpu_runtime(), stored))

    def stored_span(self, span: range) -> torch.Tensor:
        """A copy on the host."""
        row = self.codec.stored
        self.read_stored(span.start, rows := host_empty((len(span), *row.shape), row.dtype))
        return rows

    def blocks(self, table: Table, own: OwnIds) -> Iterator[RowBlock]:
        """Those rows, as the table stores them."""
        size = self.codec.stored.size
        step = rows_per_chunk(64 + max(size, table.row.size))
        for block in own.blocks(table.runtime, self.stored_span, step) if size else ():
            yield from self.recoded(table, block)

    def recoded(self, table: Table, block: RowBlock) -> Iterator[RowBlock]:
        """Saved rows as the table stores them. Only a cast is left to `Table.put`."""
        if self.codec.name == table.codec.name:
            return iter([block])
        return encoded(table, [RowBlock(block.ids, self.codec.numbers(table.runtime, block.rows))])

    def put(self, table: Table, saved: Iterable[RowBlock]) -> None:
        for block in saved:
            for recoded in self.recoded(table, block):
                table.put(recoded)
