"""How a table appears in a `state_dict`."""

import weakref
from typing import Any

import torch

from wholestore import _torch
from wholestore.device.host import CPU, as_bytes, copy_into
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.table.front.create import put_own_rows, rows_per_chunk
from wholestore.table.front.operators import InPlace
from wholestore.table.front.whole_tensor import WholeTensor, read_local, table_of
from wholestore.table.ids.ids import Listing
from wholestore.table.table import RowBlock, pausing_workers

# The copy of a table that a raw pointer was given out for. Savers find tied weights by its address.
_lasting: "weakref.WeakValueDictionary[WholeTensor, torch.Tensor]" = weakref.WeakValueDictionary()


class _Readable(InPlace):
    """Operations get its `rows`. A write to a copy of them would be lost, and so is refused."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    def rows(self, operation: str, device: torch.device | None = None) -> torch.Tensor:
        raise NotImplementedError

    def is_own(self) -> bool:
        """Whether `rows` are the table's own memory, which this rank may write."""
        return False

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = _torch.operator_name(func), kwargs or {}
        if name in ("detach", "alias") and isinstance(args[0], ShardTensor):
            return ShardTensor(args[0].table)
        written = (args[0] if name.endswith("_") else None, kwargs.get("out"))
        for target in _torch.tree_leaves(written):
            if isinstance(target, _Readable) and not target.is_own():
                raise InvalidTypeError(
                    f"{func} cannot write to a table of several ranks, or a frozen one, through a "
                    "state_dict; use load_state_dict, or write to the module's weight"
                )
        views_a_copy = func.is_view and not args[0].is_own()
        # A table may be larger than a GPU, so a copy for the host never passes through one.
        to_host = kwargs.get("device") == CPU or (name == "copy_" and args[0].is_cpu)
        device = CPU if to_host else None

        def rows_of(tensor: _Readable) -> torch.Tensor:
            return tensor.viewed_rows(name) if views_a_copy else tensor.rows(name, device)

        args, kwargs = _torch.tree_map_only(_Readable, rows_of, (args, kwargs))
        result = func(*args, **kwargs)
        return _torch.tree_map_only(torch.Tensor, _Slice, result) if views_a_copy else result

    def viewed_rows(self, operation: str) -> torch.Tensor:
        return self.rows(operation)

    def lasting_rows(self, operation: str) -> torch.Tensor:
        """At one address for as long as this tensor lives, as safetensors needs them."""
        return self.rows(operation)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def data_ptr(self) -> int:
        return self.lasting_rows("data_ptr").data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.lasting_rows("untyped_storage").untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.rows("torch.save or pickle", CPU).cpu().__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.rows("numpy").numpy(force=force)
        array.flags.writeable = self.is_own()
        return array

    def tolist(self) -> Any:
        return self.rows("tolist", CPU).tolist()


class _Slice(_Readable):
    """A view of a copy of a table's rows."""

    viewed: torch.Tensor

    @staticmethod
    def __new__(cls, view: torch.Tensor) -> "_Slice":
        tensor = _torch.wrapper_like(cls, view)
        tensor.viewed = view
        return tensor

    def rows(self, operation: str, device: torch.device | None = None) -> torch.Tensor:
        return self.viewed

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.viewed)


class ShardTensor(_Readable):
    """Has the whole table's shape. It reads all rows where one rank can, and otherwise refuses.

    torch.distributed.checkpoint finds the shard through the three methods at the end.
    """

    table: WholeTensor
    _copy: torch.Tensor | None = None  # keeps the one in `_lasting`
    _is_being_saved = False  # and so only read, which a frozen table allows

    @staticmethod
    def __new__(cls, table: WholeTensor) -> "ShardTensor":
        device = table.device if table.memory_location == "cuda" else CPU
        tensor = _torch.wrapper_tensor(cls, table.shape, table.dtype, device)
        tensor.table = table
        return tensor

    def rows(self, operation: str, device: torch.device | None = None) -> torch.Tensor:
        """All of them: a lone rank's own memory, and otherwise a copy."""
        refuse_keyed(self.table, operation)
        if self.is_own():
            return self.table.local()
        if table_of(self.table, "table").exchanges:
            raise InvalidTypeError(
                f"{operation}: this state_dict holds only one rank's rows of a "
                f"{self.table.memory_type} table; save it with ws.save or "
                "torch.distributed.checkpoint.save, or call ws.full_state_dict on every rank"
            )
        rows = torch.empty(self.shape, dtype=self.dtype, device=device or self.device)
        read_rows(self.table, 0, rows)
        return rows

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trainers move state to the rank's device, where a table's rows are as good as there."""
        here = self.table.device
        if len(args) == 1 and isinstance(args[0], torch.device | str) and not kwargs.get("copy"):
            wanted = torch.device(args[0])
            same = wanted.type == here.type and (here == CPU or wanted.index in (None, here.index))
            if same and "dtype" not in kwargs:
                return self
            if wanted == CPU and "dtype" not in kwargs:
                return self.cpu()
        return super().to(*args, **kwargs)

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """On a GPU's rank callers count on a copy, even if the table lies in host memory."""
        copies = self.table.device != CPU and not table_of(self.table, "table").exchanges
        return super().to(CPU, copy=copies)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        rows = self.rows("deepcopy")
        return rows.clone() if self.is_own() else rows

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardTensor({self.table})"

    def is_own(self) -> bool:
        table = table_of(self.table, "table")
        return table.job.size == 1 and not table.frozen and table.shards.in_memory

    def viewed_rows(self, operation: str) -> torch.Tensor:
        return self.rows(operation) if self._copy is None else self.lasting_rows(operation)

    def lasting_rows(self, operation: str) -> torch.Tensor:
        if self._copy is None:
            shared = _lasting.get(self.table)
            if shared is None or shared.shape != self.shape or self.is_own():
                self._copy = _lasting[self.table] = self.rows(operation)
                return self._copy
            self._copy = shared
        if not self.is_own():
            read_rows(self.table, 0, self._copy)
        return self._copy

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata  # slow to import

        refuse_keyed(self.table, "torch.distributed.checkpoint")
        (first, end), row_shape = self.table.row_range, self.shape[1:]
        offsets = torch.Size((first, *(0 for _ in row_shape)))
        # An empty shard starts where another does, and would be taken for a copy of it.
        needed = end > first or len(self.table) == 0
        return [ChunkStorageMetadata(offsets, torch.Size((end - first, *row_shape)))] * needed

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        self._is_being_saved = True
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: object) -> torch.Tensor:
        return read_local(self.table) if self._is_being_saved else self.table.local()


def refuse_keyed(table: WholeTensor, operation: str) -> None:
    if table_of(table, "table").keyed:
        raise InvalidTypeError(
            f"{operation}: a keyed table's rows mean nothing without their keys, which a tensor "
            "cannot hold; use ws.save and ws.load, or local_keys(), local() and scatter()"
        )


def read_rows(table: WholeTensor, first: int, target: torch.Tensor, longest: int = 0) -> None:
    """The rows from `first` on. If that is collective, `longest` is the most that a rank reads."""
    step = rows_per_chunk(table.shape[1:].numel() * table.dtype.itemsize)
    for done in range(0, max(len(target), longest) if table.numel() else 0, step):
        part = target[done : done + step]
        ids = torch.arange(first + done, first + done + len(part), device=table.device)
        copy_into(part, table.gather(ids))


def check_rows(table: WholeTensor, value: Any, name: str) -> None:
    if value is table or (isinstance(value, ShardTensor) and value.table is table):
        return  # whatever its shape was then, since a keyed table grows
    source = value.table if isinstance(value, ShardTensor) else table
    refuse_keyed(table, name)
    refuse_keyed(source, name)
    table_of(table, name).check_loadable()
    if not isinstance(value, torch.Tensor) or value.shape != table.shape:
        found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise InvalidValueError(f"{name} must have the shape {tuple(table.shape)}, not {found}")
    if source.row_range != table.row_range and table_of(source, name).exchanges:
        raise InvalidValueError(f"{name} has another partition; use ws.save and ws.load")


def load_rows(table: WholeTensor, value: Any, name: str) -> None:
    """Fills a table from its entry in a `state_dict`: another table's, or all rows as a tensor.

    Collective, and ends in a barrier. `ws.load` fills tables itself, and passes the table.
    """
    if value is table:
        return
    job = table_of(table, name).job
    with job.section("load_state_dict"):
        with job.vote("load_state_dict"):
            check_rows(table, value, name)
            job.runtime.synchronize()
        if table.frozen:
            return _require_same(table, value, name)
        if isinstance(value, ShardTensor) and value.table is table:
            return job.barrier("load_state_dict")
        own = table_of(table, name)
        with pausing_workers(job, "load_state_dict", [own]):
            stand_in = WholeTensor(own.begin_load())
            with job.publishing("load_state_dict"):
                if isinstance(value, ShardTensor):
                    _copy_blocks(value.table, stand_in)
                else:
                    put_own_rows(stand_in, value.detach()[slice(*table.row_range)])
        own.end_load()


def _copy_blocks(source: WholeTensor, target: WholeTensor) -> None:
    """This rank's rows, which it reaches by itself in both."""
    theirs, own = table_of(source, "table"), table_of(target, "table")
    ids, step = range(*target.row_range), rows_per_chunk(theirs.row.size)
    listing = Listing(len(ids), ids.start)
    for start in range(0, len(ids) if own.row.size else 0, step):
        part = ids[start : start + step]
        own.put(RowBlock(part, theirs.span(listing, start, start + len(part), theirs.row.dtype)))


def _require_same(table: WholeTensor, value: torch.Tensor, name: str) -> None:
    """Collective. For a table that cannot be filled, in a model of which the rest is resumed."""
    own, (first, end), differs = table_of(table, name), table.row_range, False
    step = rows_per_chunk(own.row.size)
    for start in range(first, first + max(own.partition.counts), step):
        span = min(start, end), min(start + step, end)
        ids = torch.arange(*span, device=table.device)
        given = value.table.gather(ids) if isinstance(value, ShardTensor) else value[slice(*span)]
        rows = table.gather(ids)
        differs |= not as_bytes(rows).equal(as_bytes(given.detach().to(rows).contiguous()))
    with own.job.vote("load_state_dict"):
        if differs:
            raise InvalidValueError(
                f"{name} {own.why_frozen}, and so is read-only, but it does not hold these rows; "
                "make a table of them, or leave them out and pass strict=False"
            )
