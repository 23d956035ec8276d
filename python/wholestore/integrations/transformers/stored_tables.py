"""Which tensors of a pretrained model's files are the rows and the scales of its embeddings."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from wholestore.device.host import as_bytes
from wholestore.errors import InvalidValueError
from wholestore.formats.parts import check_alike, open_matching
from wholestore.formats.source import Source, naming, read_whole
from wholestore.formats.torch_files import safetensors_keys
from wholestore.persist.scales import scales_beside
from wholestore.table.front.create import rows_per_chunk


@dataclass(frozen=True)
class StoredTable:
    name: str  # of the model's Parameter
    key: str  # with `scale`, as `from_files` takes them
    scale: str | None
    keys: list[str]  # all that belong to it, which transformers must not read
    shape: tuple[int, ...]
    conversions: list[Any]  # those of transformers that join its parts


def stored_tables(
    outline: PreTrainedModel, paths: list[Path], min_rows: int, key_mapping: Any
) -> Iterator[StoredTable]:
    """For each embedding with that many rows, of a model on the meta device."""
    conversions = get_model_conversion_mapping(outline, key_mapping)
    all_keys = _keys_in(paths)
    keys_by_name, converted = _rename(outline, all_keys, conversions)
    for names, shape in _embeddings(outline, min_rows):
        stored = [name for name in names if name in keys_by_name]
        if not stored:
            raise InvalidValueError(
                f"the files have no rows for {names[0]}; raise min_rows above {shape[0]} to let "
                "transformers make new ones"
            )
        keys, key = list(keys_by_name[stored[0]]), _pattern(keys_by_name[stored[0]])
        joining = _check_joined_by_rows(stored[0], converted.get(stored[0]))
        parts = open_matching(paths, key)
        found = (sum(part.shape[0] for part in parts), *check_alike(parts).shape[1:])
        if found != shape:
            raise InvalidValueError(
                f"{key} has the shape {list(found)} in the files, but the config gives "
                f"{stored[0]} the shape {list(shape)}"
            )
        for tied in stored[1:]:  # transformers unties those that differ
            if _are_equal(parts, open_matching(paths, _pattern(keys_by_name[tied]))):
                keys += keys_by_name[tied]
        scales = []
        if check_alike(parts).dtype == torch.float8_e4m3fn:
            scales = scales_beside(parts, all_keys)
        scale = _pattern(scales) if scales else None
        yield StoredTable(stored[0], key, scale, keys + scales, shape, joining)


def _keys_in(paths: list[Path]) -> list[str]:
    keys = []
    for path in paths:
        with naming(path):
            keys += safetensors_keys(path)
    return keys


def _embeddings(outline: torch.nn.Module, min_rows: int) -> list[tuple[list[str], tuple[int, ...]]]:
    """All names of each large embedding's weight, and its shape."""
    kinds = torch.nn.Embedding | torch.nn.EmbeddingBag
    weights = {id(m.weight): m.weight for m in outline.modules() if isinstance(m, kinds)}
    named = list(outline.named_parameters(remove_duplicate=False))
    return [
        ([name for name, parameter in named if parameter is weight], tuple(weight.shape))
        for weight in weights.values()
        if len(weight) >= min_rows
    ]


def _rename(
    outline: PreTrainedModel, keys: list[str], conversions: list[Any]
) -> tuple[dict[str, list[str]], dict[str, WeightConverter]]:
    """The files' keys by their name in the model, and the converter of each name that has one."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = outline.state_dict(), outline.base_model_prefix
    by_name, converted = defaultdict(list), {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        by_name[name].append(key)
        if pattern is not None:
            converted[name] = by_pattern[pattern]
    return dict(by_name), converted


def _check_joined_by_rows(name: str, converter: WeightConverter | None) -> list[Any]:
    if converter is None:
        return []
    if len(converter.source_patterns) > 1 or not all(
        isinstance(step, Concatenate) and step.dim == 0 for step in converter.operations
    ):
        raise InvalidValueError(
            f"transformers makes {name} by {converter.operations}, so its rows cannot be read "
            "where they lie; leave it out with min_rows"
        )
    return [converter]


def _pattern(keys: Sequence[str]) -> str:
    """With `*` for the number in which the keys differ. `from_files` checks what matches."""
    pieces = [re.split("([0-9]+)", key) for key in keys]
    return "".join(each[0] if len(set(each)) == 1 else "*" for each in zip(*pieces, strict=False))


def _are_equal(ones: Sequence[Source], others: Sequence[Source]) -> bool:
    if [(s.dtype, s.shape) for s in ones] != [(s.dtype, s.shape) for s in others]:
        return False
    for one, other in zip(ones, others, strict=True):
        step, rows = rows_per_chunk(one.row_bytes), one.shape[0]
        for span in ((first, min(first + step, rows)) for first in range(0, rows, step)):
            if not as_bytes(read_whole(one, *span)).equal(as_bytes(read_whole(other, *span))):
                return False
    return True
