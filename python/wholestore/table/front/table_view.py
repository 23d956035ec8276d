"""What a user's own C++ or CUDA code needs to reach a table."""

from pathlib import Path

from wholestore.errors import Explaining, InvalidValueError
from wholestore.table.front.whole_tensor import WholeTensor, table_of


def get_include() -> str:
    """The folder to add to the include path, for `<wholestore/table_view.hpp>`."""
    return str(Path(__file__).parents[2] / "include")


class TableView:
    """The C++ `wholestore::TableView` of a table.

    Its rows can be read and written by code that runs on `comm.device`. They stay valid as long as
    this object lives, also past `close()` and `finalize()`.

    Args:
        table: One that is `continuous` or `chunked`.

    Raises:
        InvalidValueError: A rank does not map all its rows as plain numbers.
    """

    def __init__(self, table: WholeTensor) -> None:
        with Explaining("TableView"):
            inner = table_of(table, "table")
            if inner.keyed:
                raise InvalidValueError("a keyed table's rows move; gather() them for your kernel")
            self._native = inner.viewable().mapped.view
            # A lone rank reaches all rows of any table, but the same code would fail on two.
            if table.collective:
                raise InvalidValueError(
                    f"a rank does not map all rows of a {table.memory_type} table; create it with "
                    "memory_type='chunked', or give your kernel local() or the result of gather()"
                )
        # While such a tensor lives, caches expect writes that they do not see.
        self._local = None if inner.frozen else table.local()

    @property
    def address(self) -> int:
        """Where the struct lies on the host, as a `const wholestore::TableView*`."""
        return self._native.address

    def __bytes__(self) -> bytes:
        """A copy of the struct, for a launcher that takes a kernel's arguments as bytes."""
        return bytes(self._native)
