"""Finding which of a checkpoint's arrays fills which of the caller's."""

from typing import Any

import torch

from wholestore.errors import InvalidValueError
from wholestore.persist.objects.arguments import entry_for
from wholestore.persist.objects.kinds import VALUE, kind_of
from wholestore.persist.objects.optimizer_state import has_saved_shapes, sharded_state
from wholestore.persist.reading.by_rank import names_as_encoded
from wholestore.persist.reading.reader import CheckpointReader
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.values import Array, arrays_in
from wholestore.table.front.keyed_tensor import KeyedTensor
from wholestore.table.front.whole_tensor import WholeTensor, table_of


class _Named(dict[str, Array]):
    """A name that an earlier object had taken at the save was changed, and is changed alike."""

    def __init__(self, places: dict[str, int], place: int) -> None:
        self._places, self._place = places, place

    def __contains__(self, array: Any) -> bool:
        return super().__contains__(array) or self._places.get(array, self._place) < self._place


class Misfits(list[str]):
    """What a load leaves out. A `strict` one raises at the first."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.objects: set[str] = set()  # that stay as they are

    def note(self, misfit: str, outcome: str, tolerable: bool = True) -> None:
        if self.strict or not tolerable:
            raise InvalidValueError(misfit + "; strict=False fills what fits" * tolerable)
        self.append(f"{misfit}; {outcome}")


def match_arrays(
    checkpoint: CheckpointReader, given: dict[str, Any], states: dict[str, Any], misfits: Misfits
) -> dict[str, Array]:
    """The arrays to fill in place, by their saved names. `states` are those of `prepare`."""
    manifest, job, entries = checkpoint.manifest, checkpoint.job, checkpoint.manifest.objects
    places = {name: place for place, name in enumerate(entries)}
    encoded = {name: names_as_encoded(entry, job) for name, entry in entries.items()}
    of_arrays = {array: places[name] for name in entries for array in encoded[name].values()}
    targets: dict[str, Array] = {}
    for name, thing in given.items():
        if name not in entries and not misfits.strict:
            misfits.note(f"the checkpoint has no {name!r}", "it stays as it is")
            misfits.objects.add(name)
            continue
        entry, kind = checkpoint.entry(name), kind_of(thing)
        found = _Named(of_arrays, places[name])
        own = _match(name, thing, states[name], entry, encoded[name], found, misfits)
        fitting = {
            array: target
            for array, target in (own or {}).items()
            if _fits(manifest.array(array), target, misfits, kind.warm_starts)
        }
        whole = own is not None and (kind.loads_in_part or len(fitting) == len(own))
        if whole and (misfits.strict or has_saved_shapes(manifest, thing, entry["value"])):
            targets |= fitting | sharded_state(manifest, thing, entry["value"])
        else:
            misfits.note(f"{name!r} cannot be loaded in part", "it stays as it is")
            misfits.objects.add(name)
    return targets


def _fits(array: SavedArray, target: Array, misfits: Misfits, tolerable: bool) -> bool:
    """Whether any of it does."""
    dtype, shape = array.dtype, array.shape
    if array.ids.keyed != isinstance(target, KeyedTensor):
        misfits.note(f"{array} {array.ids.only_fills}", "it is left out", tolerable)
        return False
    misfit = (
        f"{array} was saved as {list(shape)} of {dtype}, and cannot fill {list(target.shape)} of "
        f"{target.dtype}"
    )
    if not isinstance(target, WholeTensor):
        fits = shape == target.shape and _holds(target.dtype, dtype)
        if not fits:
            misfits.note(misfit, "it is left out", tolerable)
        return fits
    casts = dtype == target.dtype or dtype.is_floating_point == target.dtype.is_floating_point
    if (
        len(shape) == 0
        or shape[1:] != target.shape[1:]
        or not (casts and _holds(target.dtype, dtype))
        or dtype.is_complex > target.dtype.is_complex
    ):
        misfits.note(misfit, "it is left out", tolerable)
        return False
    differs = misfit if misfits.strict else misfit.replace("cannot fill", "goes into")
    table = table_of(target, array.name).stand_in()
    if table.codec.casts(dtype):
        misfits.note(differs, "its rows are cast", tolerable)
    if table.ids.takes_all(array.count):
        return True
    if (capacity := table.ids.capacity) is None:
        misfits.note(differs, f"the first {min(shape[0], len(target))} rows are loaded", tolerable)
    elif not (misfits.strict and table.frozen):  # which takes a larger one, or is only compared
        misfit = f"{array} has {shape[0]} keys, which a capacity of {capacity} cannot hold"
        misfits.note(misfit, "those that eviction would leave are loaded", tolerable)
    return True


def _holds(target: torch.dtype, saved: torch.dtype) -> bool:
    """Whether a cast at worst rounds."""
    if not torch.can_cast(saved, target):
        return False
    if saved in (target, torch.bool) or target.is_floating_point or target.is_complex:
        return True
    theirs, ours = torch.iinfo(saved), torch.iinfo(target)
    return ours.min <= theirs.min and theirs.max <= ours.max


def is_plain(entry: Any) -> bool:
    tags = (tag for tag, _ in arrays_in(entry["value"]))
    return bool(entry["kind"] == VALUE.name) and "table" not in tags


def _match(
    name: str,
    thing: Any,
    state: Any,
    entry: Any,
    encoded: dict[str, str],
    found: _Named,
    misfits: Misfits,
) -> dict[str, Array] | None:
    """None for an object of which nothing can be loaded."""
    kind = kind_of(thing)
    own_node = entry_for(name, thing, found, exact=False, state=state)["value"]
    saved = {encoded[a]: a for tag, a in arrays_in(entry["value"]) if tag in kind.in_place}
    own = {array: found[array] for tag, array in arrays_in(own_node) if tag in kind.in_place}
    if not own and kind is VALUE and is_plain(entry):
        return {}
    if entry["kind"] in kind.alike:
        return dict(zip(saved.values(), own.values(), strict=True))
    if kind.name != entry["kind"]:
        misfit = (
            f"{name!r} was saved as a {entry['kind']}, and cannot fill a {type(thing).__name__}"
        )
        misfits.note(misfit, "it is left out")
        return None
    if own.keys() != saved.keys():
        misfit = (
            f"{name!r} does not fit: the checkpoint lacks {sorted(own.keys() - saved)}, and the "
            f"object lacks {sorted(saved.keys() - own)}"
        )
        misfits.note(misfit, "those are left out", kind.warm_starts)
        if not kind.loads_in_part:
            return None
    return {saved[array]: target for array, target in own.items() if array in saved}


def has_own_state(name: str, thing: Any) -> bool:
    """Whether a load would change more of the object than its tables."""
    if kind_of(thing) is not VALUE:
        return True
    node = entry_for(name, thing, {}, exact=False)["value"]
    return any(tag == "tensor" for tag, _ in arrays_in(node))
