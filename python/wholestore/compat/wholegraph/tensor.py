"""Tensors."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Self

import torch

import wholestore as ws
from wholestore.checks import whole_number
from wholestore.compat.wholegraph._checks import (
    ArgumentError,
    check_cast,
    id_vector,
)
from wholestore.compat.wholegraph._create import check_sizes, create_table, creating, sizes_of
from wholestore.compat.wholegraph._files import (
    Load,
    own_part_file,
    part_files,
    read_files,
    write_files,
)
from wholestore.compat.wholegraph._window import Window
from wholestore.compat.wholegraph.comm import WholeMemoryCommunicator
from wholestore.errors import Explaining
from wholestore.formats.open import PathLike
from wholestore.table.front.arguments import as_tensor

Files = PathLike | Iterable[PathLike]


class WholeMemoryTensor:
    """A table, or a view of one. `create_wholememory_tensor` makes it.

    Args:
        comm: The ranks that hold it.
        window: The rows and columns of the table that it shows.
        owns: Whether destroying it closes the table.
    """

    def __init__(self, comm: WholeMemoryCommunicator, window: Window, owns: bool = False) -> None:
        self._comm, self._window, self._owns = comm, window, owns

    @property
    def table(self) -> ws.WholeTensor:
        """The wholestore table that holds the rows. WholeGraph has no such attribute."""
        return self._window.table

    @property
    def wmb_tensor(self) -> Self:
        """What the functions of `wholegraph_ops` and `wholememory_ops` take."""
        return self

    @property
    def dtype(self) -> torch.dtype:
        """The rows' dtype."""
        return self.table.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes, over all ranks."""
        return self._window.shape

    def dim(self) -> int:
        """1 or 2."""
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        """The elements from one row to the next, and from one column."""
        return (*self.table.shape[1:], 1)

    def storage_offset(self) -> int:
        """The elements before a view's first."""
        pairs = zip(self._window.spans, self.stride(), strict=True)
        return sum(span.start * stride for span, stride in pairs)

    def get_comm(self) -> WholeMemoryCommunicator:
        """The communicator that holds it."""
        return self._comm

    def gather(
        self, indice: torch.Tensor, *, force_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """The rows of some ids, with zeros for a negative one. Collective if the table is.

        Args:
            indice: The rows' ids, in one dimension.
            force_dtype: Casts the rows, between floats or between integers.

        Raises:
            InvalidIdError: An id lies past the end.
        """
        with self._window.checking("gather"):
            ids = self._window.table_ids(id_vector(indice))
            if force_dtype is not None:
                check_cast(self.dtype, force_dtype)
        rows = self.table.gather(ids, dtype=force_dtype, skip_negative=True)
        return self._window.columns_of(rows).contiguous()

    def scatter(self, input_tensor: torch.Tensor, indice: torch.Tensor) -> None:
        """Writes rows, and skips negative ids. Collective if the table is.

        Args:
            input_tensor: A row for each id.
            indice: The rows' ids, in one dimension.

        Raises:
            InvalidIdError: An id lies past the end.
        """
        with self._window.checking("scatter"):
            ids = self._window.table_ids(id_vector(indice))
            values, shape = as_tensor("input_tensor", input_tensor), (len(ids), *self.shape[1:])
            if values.shape != shape:
                raise ArgumentError(
                    f"input_tensor must have the shape {shape}, not {tuple(values.shape)}"
                )
            check_cast(values.dtype, self.dtype)
            if len(ids) > 0 and ids.min() < 0:
                ids, values = ids[ids >= 0], values[(ids >= 0).to(values.device)]
        if fenced := _called_by_cugraph_pyg():
            self._comm.barrier()
        if self._window.has_all_columns:
            self.table.scatter(values, ids)
        else:
            self._window.write_columns(ids, values)
        if fenced:
            self._comm.barrier()

    def get_sub_tensor(self, starts: Sequence[int], ends: Sequence[int]) -> "WholeMemoryTensor":
        """A view of a range of rows and columns.

        Args:
            starts: The first of each dimension, or -1 for 0.
            ends: The end of each, or -1 for its size.
        """
        with Explaining("get_sub_tensor"):
            if not len(starts) == len(ends) == self.dim():
                raise ws.InvalidValueError(f"starts and ends must each hold {self.dim()} numbers")
            spans = []
            for span, start, end in zip(self._window.spans, starts, ends, strict=True):
                first = 0 if start == -1 else whole_number("a start", start, 0, len(span) - 1)
                last = len(span) if end == -1 else whole_number("an end", end, first + 1, len(span))
                spans.append(span[first:last])
        return WholeMemoryTensor(self._comm, Window(self.table, tuple(spans)))

    def get_local_tensor(self, host_view: bool = False) -> tuple[torch.Tensor, int]:
        """This rank's rows without a copy, and the id of the first.

        Args:
            host_view: Asks for a CPU tensor, which `cuda` memory refuses.
        """
        with Explaining("get_local_tensor"):
            return self._window.local(host_view)

    def get_global_tensor(self, host_view: bool = False) -> torch.Tensor:
        """All rows as one tensor, without a copy.

        Args:
            host_view: Asks for a CPU tensor, which `cuda` memory refuses.

        Raises:
            InvalidValueError: The memory does not lie in one address range.
        """
        with Explaining("get_global_tensor"):
            return self._window.whole(host_view)

    def get_all_chunked_tensor(self, host_view: bool = False) -> list[torch.Tensor]:
        """Each rank's rows, without a copy.

        Args:
            host_view: Asks for a CPU tensor, which `cuda` memory refuses.

        Raises:
            InvalidValueError: This rank does not map them all.
        """
        with Explaining("get_all_chunked_tensor"):
            return self._window.by_rank(host_view)

    def from_filelist(
        self, filelist: Files, round_robin_size: int = 0, *, allow_padding: bool = False
    ) -> None:
        """Collective. Fills the table from raw files.

        Args:
            filelist: Raw files, whose rows are joined in this order.
            round_robin_size: The blocks in which rows are dealt to the ranks, unless it is 0.
            allow_padding: Takes files that have more rows than the table.

        Raises:
            InvalidValueError: The files hold too few rows, or too many.
        """
        load = Load(self._window, filelist, allow_padding, round_robin_size)
        read_files(self._window.stored.job, "from_filelist", [load])

    def from_file_prefix(
        self, file_prefix: PathLike, part_count: int | None = None, *, allow_padding: bool = False
    ) -> None:
        """Collective. Fills the table from part files.

        Args:
            file_prefix: The start of the part files' paths.
            part_count: How many parts there are; by default one for each rank.
            allow_padding: Takes files that have more rows than the table.

        Raises:
            InvalidValueError: The files hold too few rows, or too many.
        """
        files = part_files(self._window.stored.job, file_prefix, part_count)
        self.from_filelist(files, allow_padding=allow_padding)

    def local_to_file(self, filename: PathLike) -> None:
        """Collective. Writes this rank's rows as a raw file.

        Args:
            filename: A path that no other rank passes.
        """
        write_files(self._window.stored.job, "local_to_file", [(self._window, filename)])

    def to_file_prefix(self, file_prefix: PathLike) -> None:
        """Collective. Writes a part file for each rank.

        Args:
            file_prefix: The start of the part files' paths.
        """
        job = self._window.stored.job
        write_files(job, "to_file_prefix", [(self._window, own_part_file(job, file_prefix))])


def window_of(tensor: WholeMemoryTensor) -> Window:
    return tensor._window  # noqa: SLF001


def create_wholememory_tensor(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    strides: Sequence[int] | None,
    tensor_entry_partition: Iterable[int] | None = None,
) -> WholeMemoryTensor:
    """Collective. A table of zeros.

    Args:
        comm: The ranks that hold it.
        memory_type: "continuous", "chunked", "distributed" or "hierarchy".
        memory_location: "cpu" or "cuda".
        sizes: One or two.
        dtype: The rows' dtype.
        strides: Pads the rows to the first of these. None for no padding.
        tensor_entry_partition: Each rank's row count.

    Raises:
        InvalidValueError: The sizes, dtype or placement cannot be used.

    Example:
        >>> t = create_wholememory_tensor(world, "chunked", "cpu", [1000, 8], torch.float32, None)
    """
    with creating(comm):
        stored = shape = check_sizes(sizes)
        if strides is not None:
            if len(strides) != len(shape) or strides[-1] != 1 or strides[0] < [*shape, 1][1]:
                raise ArgumentError(f"the strides {list(strides)} do not fit the sizes {shape}")
            stored = [shape[0], *map(int, strides[:-1])]
    table = create_table(comm, memory_type, memory_location, dtype, stored, tensor_entry_partition)
    return WholeMemoryTensor(comm, Window.of(table, shape), owns=True)


def create_wholememory_tensor_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: Files,
    dtype: torch.dtype,
    last_dim_size: int = 0,
    last_dim_strides: int = -1,
    tensor_entry_partition: Iterable[int] | None = None,
) -> WholeMemoryTensor:
    """Collective. A table with the rows of raw files.

    Args:
        comm: The ranks that hold it.
        memory_type: "continuous", "chunked", "distributed" or "hierarchy".
        memory_location: "cpu" or "cuda".
        filelist: Raw files, whose rows are joined in this order.
        dtype: The rows' dtype.
        last_dim_size: The rows' width, or 0 for one dimension.
        last_dim_strides: Pads the rows to this width, unless it is -1.
        tensor_entry_partition: Each rank's row count.

    Raises:
        InvalidValueError: A file is not a whole number of rows.
    """
    paths, sizes = sizes_of(comm, filelist, dtype, last_dim_size)
    strides = [last_dim_strides, 1] if last_dim_size and last_dim_strides != -1 else None
    tensor = create_wholememory_tensor(
        comm, memory_type, memory_location, sizes, dtype, strides, tensor_entry_partition
    )
    tensor.from_filelist(paths)
    return tensor


def destroy_wholememory_tensor(wm_tensor: WholeMemoryTensor) -> None:
    """Closes a table.

    Args:
        wm_tensor: The table. A view's is left alone.
    """
    if wm_tensor._owns:  # noqa: SLF001
        wm_tensor.table.close()


def _called_by_cugraph_pyg() -> bool:
    """Of the calling function. That library scatters on all ranks, and reads with no barrier.

    Other programs may scatter on one rank alone, which a barrier would hang.
    """
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    return str(caller and caller.f_globals.get("__name__")).startswith("cugraph_pyg.")
