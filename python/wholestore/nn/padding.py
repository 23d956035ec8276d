"""What differs in the arguments of a lookup by key."""

from wholestore.checks import whole_number
from wholestore.errors import InvalidValueError
from wholestore.table.front.arguments import signed_keys
from wholestore.table.ids.keys import keys_of
from wholestore.table.table import Table


def padding_for(table: Table, padding_idx: int | None) -> int | None:
    """A keyed table from now on leaves it out of training."""
    if padding_idx is None or not table.keyed:
        return padding_row(padding_idx, table.count)
    key: int = signed_keys(whole_number("padding_idx", padding_idx, -(2**63), 2**64 - 1))
    if (known := keys_of(table).padding) not in (None, key):
        raise InvalidValueError(f"a keyed table has one padding_idx, and this one's is {known}")
    keys_of(table).padding = key
    return key


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """A negative index counts from the end, as in torch.nn.Embedding."""
    if padding_idx is None:
        return None
    return whole_number("padding_idx", padding_idx, -rows, rows - 1) % rows


def check_padding(table: Table, padding: int | None) -> None:
    """Of a lookup that trains a keyed table."""
    if padding is None and (key := keys_of(table).padding) is not None:
        raise InvalidValueError(
            "a keyed table leaves its padding key out of all training; give every module that "
            f"trains it padding_idx={key}"
        )
