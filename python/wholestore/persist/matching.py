"""Finding which of a checkpoint's arrays fills which of the caller's."""

from typing import Any

from wholestore.errors import InvalidValueError
from wholestore.persist.by_rank import names_as_encoded
from wholestore.persist.keyed import check_keyed
from wholestore.persist.kinds import VALUE, kind_of
from wholestore.persist.objects import entry_for
from wholestore.persist.reading import Reading
from wholestore.persist.tree import Array, arrays_in
from wholestore.tensor.whole_tensor import WholeTensor


class _Named(dict[str, Array]):
    """A name that an earlier object had taken at the save was changed, and is changed alike."""

    def __init__(self, places: dict[str, int], place: int) -> None:
        self._places, self._place = places, place

    def __contains__(self, array: Any) -> bool:
        return super().__contains__(array) or self._places.get(array, self._place) < self._place


def match_arrays(checkpoint: Reading, given: dict[str, Any]) -> dict[str, Array]:
    """The arrays to fill in place, by their saved names. Raises if an object does not fit."""
    entries, job = checkpoint.manifest.objects, checkpoint.job
    places = {name: place for place, name in enumerate(entries)}
    encoded = {name: names_as_encoded(entry, job) for name, entry in entries.items()}
    of_arrays = {array: places[name] for name in entries for array in encoded[name].values()}
    targets: dict[str, Array] = {}
    for name, thing in given.items():
        entry = checkpoint.entry(name)
        targets |= _match(name, thing, entry, encoded[name], _Named(of_arrays, places[name]))
    for array, target in targets.items():
        dtype, shape = checkpoint.manifest.layout(array)
        if check_keyed(checkpoint.manifest, array, target):
            shape = (len(target), *shape[1:])
        if shape != target.shape or (isinstance(target, WholeTensor) and dtype != target.dtype):
            raise InvalidValueError(
                f"{array} was saved as {list(shape)} of {dtype}, and cannot fill "
                f"{list(target.shape)} of {target.dtype}"
            )
    return targets


def is_plain(entry: Any) -> bool:
    tags = (tag for tag, _ in arrays_in(entry["value"]))
    return bool(entry["kind"] == VALUE.name) and "table" not in tags


def _match(
    name: str, thing: Any, entry: Any, encoded: dict[str, str], found: _Named
) -> dict[str, Array]:
    kind, own_node = kind_of(thing), entry_for(name, thing, found, exact=False)["value"]
    saved = {encoded[a]: a for tag, a in arrays_in(entry["value"]) if tag in kind.in_place}
    own = {array: found[array] for tag, array in arrays_in(own_node) if tag in kind.in_place}
    if not own and kind is VALUE and is_plain(entry):
        return {}
    if entry["kind"] in kind.alike:
        return dict(zip(saved.values(), own.values(), strict=True))
    if kind.name != entry["kind"]:
        raise InvalidValueError(
            f"{name!r} was saved as a {entry['kind']}, and cannot fill a {type(thing).__name__}"
        )
    if own.keys() != saved.keys():
        raise InvalidValueError(
            f"{name!r} does not fit: the checkpoint lacks {sorted(own.keys() - saved)}, and the "
            f"object lacks {sorted(saved.keys() - own)}"
        )
    return {saved[array]: target for array, target in own.items()}


def has_own_state(name: str, thing: Any) -> bool:
    """Whether a load would change more of the object than its tables."""
    if kind_of(thing) is not VALUE:
        return True
    node = entry_for(name, thing, {}, exact=False)["value"]
    return any(tag == "tensor" for tag, _ in arrays_in(node))
