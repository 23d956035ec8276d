"""Finding which of a checkpoint's arrays fills which of the caller's."""

from itertools import chain
from typing import Any

import torch

from wholestore.errors import InvalidValueError
from wholestore.nn.weights.weight import Weight
from wholestore.persist.objects.arguments import entry_for
from wholestore.persist.objects.by_rank import names_as_encoded
from wholestore.persist.objects.fsdp import sharded_state
from wholestore.persist.objects.kinds import VALUE, kind_of
from wholestore.persist.objects.optimizer_state import as_listed
from wholestore.persist.reading.reader import Reading
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.values import Array, arrays_in, decode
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
    checkpoint: Reading, given: dict[str, Any], states: dict[str, Any], misfits: Misfits
) -> dict[str, Array]:
    """The arrays to fill in place, by their saved names. `states` are those of `Kind.prepare`."""
    entries, job = checkpoint.manifest.objects, checkpoint.job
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
            if _fits(checkpoint.manifest, array, target, misfits, kind.warm_starts)
        }
        whole = own is not None and (kind.loads_in_part or len(fitting) == len(own))
        if whole and (misfits.strict or _has_its_shapes(checkpoint, thing, entry)):
            targets |= fitting | sharded_state(checkpoint.manifest, thing, entry)
        else:
            misfits.note(f"{name!r} cannot be loaded in part", "it stays as it is")
            misfits.objects.add(name)
    return targets


def _fits(manifest: Manifest, array: str, target: Array, misfits: Misfits, tolerable: bool) -> bool:
    """Whether any of it does."""
    (dtype, shape), keyed = manifest.layout(array), isinstance(target, KeyedTensor)
    if manifest.is_keyed(array) != keyed:
        saved, given = ("no", "no") if keyed else ("a", "only a")
        misfit = f"{array} was saved as {saved} keyed table, and fills {given} keyed table"
        misfits.note(misfit, "it is left out", tolerable)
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
    table = table_of(target, array).stand_in()
    if table.codec.casts(dtype):
        misfits.note(differs, "its rows are cast", tolerable)
    if not keyed and shape[0] != len(target):
        misfits.note(differs, f"the first {min(shape[0], len(target))} rows are loaded", tolerable)
    elif shape[0] > (capacity := table.ids.capacity or shape[0]):
        if misfits.strict and table.frozen:  # it takes a larger one, or is only compared
            return True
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


def _has_its_shapes(checkpoint: Reading, thing: Any, entry: Any) -> bool:
    """torch's optimizers take any state, and would fail only at their next step."""
    if not isinstance(thing, torch.optim.Optimizer):
        return True
    saved = decode(entry["value"], lambda tag, a: tag == "tensor" and tuple(checkpoint.shape(a)))
    groups = thing.param_groups, as_listed(thing, saved)["param_groups"]
    ours, theirs = ([group["params"] for group in each] for each in groups)
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(
        value in ((), parameter.shape)
        for parameter, index in zip(chain(*ours), chain(*theirs), strict=True)
        for value in saved["state"].get(index, {}).values()
        if isinstance(value, tuple)
        and not (isinstance(parameter, Weight) and parameter.trained.owners)
    )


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
