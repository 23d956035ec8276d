"""What a server offers: its objects as in a checkpoint's manifest, and the layout of each array."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from wholestore.memory.row_format import RowFormat, check_dtype
from wholestore.persist.objects.kinds import saved_kind
from wholestore.persist.stored.values import arrays_in
from wholestore.persist.stored.well_formed import (
    check_key_rules,
    check_objects,
    checked_size,
    require,
)
from wholestore.table.codecs import Codec, codec_or_plain
from wholestore.table.ids.directory import BUCKET

PROTOCOL = 3


@dataclass(frozen=True)
class Catalog:
    objects: dict[str, dict[str, Any]]  # each with its "kind" and its encoded "value"
    arrays: dict[str, tuple[str, list[int]]]  # dtype and shape
    codecs: dict[str, str]  # of the tables that are quantized
    keys: dict[str, dict[str, Any]]  # of those that are keyed: rules, seed and the index's array

    def check(self) -> None:
        """Raises unless it is well formed."""
        for array, layout in self.arrays.items():
            checked_size(array, *layout)
            self.size(array)
        for array, keys in self.keys.items():
            check_key_rules(keys)
            fits = array in self.arrays and self.row(keys["index"]) == BUCKET
            require(fits, f"{array} has no index")
        check_objects(self.objects, self.shape)
        list(self.lines())

    def dtype(self, array: str) -> torch.dtype:
        return check_dtype(vars(torch).get(self.arrays[array][0]))

    def shape(self, array: str) -> list[int]:
        return self.arrays[array][1]

    def codec(self, array: str) -> Codec:
        row = RowFormat(self.dtype(array), tuple(self.shape(array)[1:]))
        return codec_or_plain(self.codecs.get(array), row)

    def row(self, array: str) -> RowFormat:
        """As it is stored."""
        return self.codec(array).stored

    def size(self, array: str) -> int:
        return math.prod(self.shape(array)[:1]) * self.row(array).size

    def lines(self) -> Iterator[str]:
        for name, entry in self.objects.items():
            arrays = [array for _, array in arrays_in(entry["value"])]
            if described := saved_kind(entry).describe(entry["value"], self.shape):
                yield f"{name}: {described}"
            elif len(arrays) == 1:
                (dtype, shape), codec = self.arrays[arrays[0]], self.codecs.get(arrays[0])
                kind = "keyed " * (arrays[0] in self.keys) + entry["kind"]
                quantized = f", quantized to {codec}" if codec else ""
                yield f"{name}: {kind} of {dtype}, {shape}{quantized}"
            else:
                yield f"{name}: {entry['kind']}"
