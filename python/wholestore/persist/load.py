"""Reading a checkpoint into objects, or into new tables. All is checked before anything changes."""

import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from wholestore.comm.collective import collective
from wholestore.comm.communicator import Communicator, job_of, live_job
from wholestore.comm.job import Job
from wholestore.embedding.saved_state import loading_inside_vote
from wholestore.errors import InvalidValueError
from wholestore.formats.open import PathLike
from wholestore.memory.partition import Partition
from wholestore.memory.placement import choose_placement
from wholestore.persist.by_rank import LeftOutError, copies, explaining_gaps, left_out
from wholestore.persist.keyed import load_keyed, open_keyed
from wholestore.persist.kinds import VALUE, kind_of, saved_kind, tables_in
from wholestore.persist.matching import has_own_state, is_plain, match_arrays
from wholestore.persist.objects import check_objects, check_table
from wholestore.persist.parts import extents_of
from wholestore.persist.reading import Reading, reading
from wholestore.persist.tree import arrays_in, decode
from wholestore.tensor.create import build
from wholestore.tensor.on_disk import build_on_disk
from wholestore.tensor.whole_tensor import WholeTensor, table_of
from wholestore.tracing import traced


@traced("load")
def load(
    path: PathLike, objects: Mapping[str, Any] | None = None, *, comm: Communicator | None = None
) -> dict[str, Any]:
    """Fills any of the saved objects in place.

    Collective. The number of ranks, the partitions, and the memory types and locations may all
    differ from those at the save. Shapes and the tables' dtypes may not. A save to the same folder
    meanwhile does not disturb it. A table that is quantized or on disk must hold the saved rows.

    Args:
        path: The checkpoint's folder.
        objects: What to fill, by the names under which it was saved.
        comm: The tables' communicator, if that is a split one.

    Returns:
        The plain values that were saved, by name. One that differed by rank is this rank's. On
        another number of ranks it is left out, and asking for it raises a `KeyError` that says so.

    Raises:
        FileError: There is no checkpoint, a file cannot be read, or this process's background save
            to the folder has failed and nothing has raised that yet.
        InvalidValueError: A file is damaged, or an object does not fit. No table has changed.
        KeyError: An object to fill differed by rank, and the number of ranks has changed.

    Example:
        >>> step = ws.load("run", {"model": model})["step"]
    """
    job = live_job("load") if comm is None else job_of(comm, "load")
    with job.section("load"), reading(job, "load", path) as checkpoint:
        with job.vote("load") as vote:
            given = check_objects({} if objects is None else objects)
            vote.signature = str(list(given))
        return _load(checkpoint, given)


def _load(checkpoint: Reading, given: dict[str, Any]) -> dict[str, Any]:
    job, saved = checkpoint.job, checkpoint.manifest.objects
    entries = {name: checkpoint.entry(name) for name in saved}
    kinds = {name: kind_of(thing) for name, thing in given.items()}
    gaps = left_out(saved, saved, job.size)
    _refuse_to_fill(job, given, gaps)
    for name, kind in kinds.items():
        kind.prepare(given[name])
    with job.vote("load"):
        targets = match_arrays(checkpoint, given)
        tables = {array: t for array, t in targets.items() if isinstance(t, WholeTensor)}
        for array, table in tables.items():
            check_table(job, array, table_of(table, array))
            if not table_of(table, array).special_form:
                table_of(table, array).writable()
        job.runtime.synchronize()
    plain = [
        name
        for name, entry in entries.items()
        if name not in gaps and (is_plain(entry) or (entry["kind"] == VALUE.name and name in given))
    ]
    # The same on every rank, since they share the reading.
    returned = [n for n in saved if n not in gaps and any(map(is_plain, copies(saved[n])))]
    checkpoint.verify([*given, *returned])
    for array, rows in checkpoint.partitions(given).items():
        if table_of(tables[array], array).partition != rows:
            raise InvalidValueError(
                f"load: {array} is of another graph than the one to fill; create it with ws.open"
            )

    if read_only := [array for array, t in tables.items() if table_of(t, array).special_form]:
        with job.vote("load"):
            for array in read_only:
                checkpoint.require_same(array, tables.pop(array))

    def fetch(tag: str, array: str) -> Any:
        own = targets.get(array)
        return own if isinstance(own, WholeTensor) else checkpoint.dense(tag, array, own)

    # Dense state first, since an object may still refuse it.
    with job.vote("load"), loading_inside_vote():
        turns = {
            name: turn for name in given if (turn := kinds[name].turn(given[name])) is not None
        }
        for name in sorted(turns, key=turns.__getitem__):
            given[name].load_state_dict(decode(entries[name]["value"], fetch))
        values = {name: decode(entries[name]["value"], fetch) for name in plain}
    for array in list(filter(checkpoint.manifest.is_keyed, tables)):
        load_keyed("load", checkpoint.manifest, array, table_of(tables.pop(array), array))
    with job.publishing("load"):
        for array, table in tables.items():
            checkpoint.fill(array, table)
    job.raise_deferred()
    return explaining_gaps(values, gaps)


def _refuse_to_fill(job: Job, given: dict[str, Any], gaps: dict[str, str]) -> None:
    """Collective. An object that stayed as it was would pass for a loaded one."""
    if names := [name for name in given if name in gaps]:
        with job.vote("load") as vote:
            unfilled = vote.greatest(*(has_own_state(name, given[name]) for name in names))
        for name in itertools.compress(names, unfilled.value):
            raise LeftOutError(f"load: {gaps[name]}")


@collective("open")
def open(
    comm: Communicator,
    path: PathLike,
    *,
    names: Iterable[str] | None = None,
    memory_type: str = "auto",
    memory_location: str = "cpu",
) -> dict[str, Any]:
    """Creates a checkpoint's tables, embeddings and graphs.

    Collective. An optimizer's state is left to `load`.

    Args:
        comm: The ranks that are to hold them.
        path: The checkpoint's folder.
        names: The objects to open, if not all.
        memory_type: As for `create_tensor`.
        memory_location: "cpu", "cuda", or "disk", with which rows stay in the files and graphs go
            to host memory.

    Returns:
        Those objects and the plain values, by name. A table inside a saved model comes under its
        dotted name, such as "model.users.weight". Values that differed by rank are as for `load`.

    Raises:
        FileError: There is no checkpoint, or a file cannot be read.
        InvalidValueError: A file is damaged, or a name is not in the checkpoint.

    Example:
        >>> x = ws.open(comm, "data", names=["x"], memory_location="disk")["x"]
    """
    job = job_of(comm, "open")
    with reading(job, "open", path) as checkpoint:
        with job.vote("open") as vote:
            wanted = checkpoint.manifest.objects if names is None else names
            chosen = [wanted] if isinstance(wanted, str) else list(wanted)
            for name in chosen:
                checkpoint.entry(name)
            chosen = [n for n in chosen if saved_kind(checkpoint.manifest.objects[n]).opens]
            vote.signature = str(chosen)
        return _open(checkpoint, chosen, memory_type, memory_location)


def _open(checkpoint: Reading, names: list[str], memory_type: str, location: str) -> dict[str, Any]:
    job, entries = checkpoint.job, {name: checkpoint.entry(name) for name in names}
    on_disk: set[str] = set()
    if location == "disk":
        staying = [entry["value"] for entry in entries.values() if saved_kind(entry).stays_on_disk]
        on_disk, location = {array for tag, array in arrays_in(staying) if tag == "table"}, "cpu"
    placement = choose_placement(job, "open", memory_type, location)
    checkpoint.verify(names, unread=on_disk)
    partitions = checkpoint.partitions(names)

    def new_table(array: str) -> WholeTensor:
        manifest = checkpoint.manifest
        if manifest.is_keyed(array):
            return open_keyed(job, manifest, array, "disk" if array in on_disk else location)
        partition = partitions.get(array) or Partition.even(checkpoint.shape(array)[0], job.size)
        row, codec = manifest.stored_row(array), manifest.codec(array)
        if array in on_disk:
            extents = partial(extents_of, manifest, array)
            table = build_on_disk(job, "open", memory_type, partition, row, extents)
        else:
            fill = partial(checkpoint.fill_stored, array)
            table = build(job, "open", placement, partition, row, fill)
        if codec is not None:
            table_of(table, array).decode_with(codec)
        return table

    nodes = [entry["value"] for entry in entries.values()]
    tables = {array: new_table(array) for tag, array in arrays_in(nodes) if tag == "table"}

    def fetch(tag: str, array: str) -> Any:
        return tables[array] if tag == "table" else checkpoint.dense(tag, array)

    opened: dict[str, Any] = {}
    gaps = left_out(checkpoint.manifest.objects, names, job.size)
    with job.vote("open"):
        for name, entry in entries.items():
            if name in gaps:
                opened |= tables_in(entry["value"], fetch)
            else:
                opened |= saved_kind(entry).open(name, entry["value"], fetch)
    return explaining_gaps(opened, gaps)
