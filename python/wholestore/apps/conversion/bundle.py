"""What an .npz file or a saved dict of PyG's Data holds beside its edges."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

import wholestore as ws
from wholestore.apps.conversion.splits import SplitFile
from wholestore.formats.open import ReadOptions, keys_of, marked_format, open_array
from wholestore.formats.source import naming
from wholestore.formats.torch_files import pt_value

_NAMES = {
    "x": ("x", "node_feat", "features", "feat"),
    "y": ("y", "node_label", "labels", "label"),
    "edge_attr": ("edge_attr",),
}
_USES = (("train",), ("val", "valid"), ("test",))
_SPLIT_NAMES = ("{}_idx", "{}_mask", "{}_index", "idx_{}", "{}")


class Bundle:
    """It is empty for any other file. An array that does not fit is left out, with a warning."""

    def __init__(self, path: Path) -> None:
        self.path, self.warnings = path, list[str]()
        with naming(path):
            self._keys = (keys_of(path) or []) if path.is_file() else []
            self.num_nodes = self._count_nodes() if self._keys else None

    def find(self, name: str) -> tuple[str, int] | None:
        """The key and the rows of x, y or edge_attr."""
        if (key := _first_of(_NAMES[name], self._keys)) is None:
            return None
        if not (shape := self._shape(key)):
            self.leave_out(key, "is no array of numbers")
            return None
        return key, shape[0]

    def split(self) -> list[SplitFile] | None:
        names = ([name.format(word) for name in _SPLIT_NAMES for word in use] for use in _USES)
        keys = [key for its in names if (key := _first_of(its, self._keys))]
        if len(keys) == 3 and all(self._shape(key)[1:] in ((), (1,)) for key in keys):
            return [SplitFile(self.path, key) for key in keys]
        if keys:
            self.leave_out(", ".join(keys), "is not one split in three lists or masks")
        return None

    def leave_out(self, key: str, cause: str) -> None:
        self.warnings.append(f"{self.path}: {key} {cause}, and was left out")

    def _shape(self, key: str) -> tuple[int, ...]:
        try:
            with naming(self.path):
                return open_array(self.path, ReadOptions(key)).shape
        except (ws.InvalidTypeError, ws.InvalidValueError) as error:
            if "damaged" in str(error) or "cut short" in str(error):
                raise
        return ()

    def _count_nodes(self) -> int | None:
        nodes = None
        if (kind := marked_format(self.path)) == ".pt":
            nodes = pt_value(self.path, "num_nodes")
        elif kind == ".npz" and "num_nodes" in self._keys:
            with np.load(self.path) as arrays:
                nodes = arrays["num_nodes"].item()
        return None if nodes is None else int(nodes)


def _first_of(names: Collection[str], keys: Collection[str]) -> str | None:
    return next((name for name in names if name in keys), None)
