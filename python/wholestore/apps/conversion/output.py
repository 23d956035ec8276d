"""Keeping a conversion from replacing another checkpoint."""

from collections.abc import Collection
from pathlib import Path

from wholestore.errors import InvalidValueError, WholeStoreError
from wholestore.persist.stored.manifest import Manifest


def check_output(folder: Path, names: Collection[str]) -> None:
    """`names` are those that an earlier conversion of this kind may have saved."""
    try:
        held = list(Manifest.read(folder).objects)
    except WholeStoreError:
        return  # there is none, or the save will say what is in its way
    if not set(held) <= set(names):
        raise InvalidValueError(f"{folder} holds a checkpoint of {held}; choose another folder")
