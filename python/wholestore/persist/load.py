"""Reading a checkpoint into objects, or into new tables. All is checked before anything changes."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from wholestore._torch import tree_leaves
from wholestore.comm.communicator import Communicator, collective, job_of, live_job
from wholestore.comm.job import Job
from wholestore.errors import Explaining, InvalidValueError
from wholestore.formats.open import PathLike
from wholestore.memory.partition import Partition
from wholestore.memory.placement import Place, choose_placement
from wholestore.nn.optimizers.saved_state import loading_inside_vote
from wholestore.persist.objects.arguments import check_table, named_objects
from wholestore.persist.objects.kinds import VALUE, kind_of, saved_kind, tables_in
from wholestore.persist.reading.by_rank import LeftOutError, explaining_gaps, left_out, rank_zeros
from wholestore.persist.reading.filling import Filling, holds_saved_rows
from wholestore.persist.reading.matching import Misfits, has_own_state, is_plain, match_arrays
from wholestore.persist.reading.reader import CheckpointReader, reading
from wholestore.persist.reading.refresh import (
    Targets,
    note_origin,
    raise_frozen_capacities,
    read_deltas,
    standing_of,
)
from wholestore.persist.stored.array import SavedArray
from wholestore.persist.stored.manifest import copies
from wholestore.persist.stored.migration import with_ids_in_graph
from wholestore.persist.stored.values import arrays_in, decode
from wholestore.table.front.keyed_tensor import front_of
from wholestore.table.front.on_disk import build_on_disk
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.tracing import traced

_log = logging.getLogger("wholestore")
_LEFT_OUT = object()


@traced("load")
def load(
    path: PathLike,
    objects: Mapping[str, Any] | None = None,
    *,
    comm: Communicator | None = None,
    strict: bool = True,
    by_rank: bool = True,
) -> dict[str, Any]:
    """Fills any of the saved objects in place.

    Collective. The number of ranks, the partitions, and the memory types and locations may all
    differ from those at the save. A save to the same folder meanwhile does not disturb it. If it
    is cut short, its tables refuse use until the next load.

    A table that still holds an earlier save of the same chain reads only what has changed since.
    Other threads may look up meanwhile, and each of their calls sees the rows of one save. A frozen
    or quantized table follows the folder that its rows came from, and must match any other.

    Args:
        path: The checkpoint's folder.
        objects: What to fill, by the names under which it was saved.
        comm: The tables' communicator, if that is a split one.
        strict: With False it fills what fits, and logs the rest as a warning. A table may then
            have more or fewer rows, another dtype or a smaller capacity, and a model other names.
        by_rank: With False, every rank gets rank 0's copy of what differed by rank.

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
            given = named_objects({} if objects is None else objects)
            vote.signature = f"{list(given)}, strict={bool(strict)}, by_rank={bool(by_rank)}"
        if not by_rank:
            checkpoint.manifest.objects = rank_zeros(checkpoint.manifest.objects)
        return _load(checkpoint, given, Misfits(bool(strict)))


def _load(checkpoint: CheckpointReader, given: dict[str, Any], misfits: Misfits) -> dict[str, Any]:
    job, saved = checkpoint.job, checkpoint.manifest.objects
    entries = {name: checkpoint.entry(name) for name in saved}
    kinds = {name: kind_of(thing) for name, thing in given.items()}
    gaps = left_out(saved, saved, job.size)
    _refuse_to_fill(job, given, gaps)
    states = {
        name: kind.prepare(given[name], entries[name]["value"])
        for name, kind in kinds.items()
        if name in entries
    }
    with job.vote("load") as vote:
        targets = match_arrays(checkpoint, given, states, misfits)
        given = {name: thing for name, thing in given.items() if name not in misfits.objects}
        tables = {a: table_of(t, a) for a, t in targets.items() if isinstance(t, WholeTensor)}
        for array, table in tables.items():
            check_table(job, array, table, to_load=True)
        vote.signature = f"{list(given)}, tables {list(tables)}"
        job.runtime.before_write()
        job.runtime.synchronize()
    # The same on every rank, since they share the reading.
    returned = [n for n in saved if n not in gaps and any(map(is_plain, copies(saved[n])))]
    by_array = {checkpoint.manifest.array(array): table for array, table in tables.items()}
    filling, holding = _prepare_tables(checkpoint, by_array, list(given), returned, misfits)
    plain = [
        name
        for name, entry in entries.items()
        if name not in gaps and (is_plain(entry) or (entry["kind"] == VALUE.name and name in given))
    ]

    def fetch(tag: str, array: str) -> Any:
        own = targets.get(array)
        return own if isinstance(own, WholeTensor) else checkpoint.dense(tag, array, own)

    def fetch_if_wanted(tag: str, array: str) -> Any:
        return fetch(tag, array) if array in targets or tag == "ndarray" else _LEFT_OUT

    # Dense state first, since an object may still refuse it.
    with job.vote("load"), loading_inside_vote():
        turns = {
            name: turn for name in given if (turn := kinds[name].turn(given[name])) is not None
        }
        for name in sorted(turns, key=turns.__getitem__):
            if misfits.strict or not kinds[name].loads_in_part:
                given[name].load_state_dict(decode(entries[name]["value"], fetch))
            else:
                _load_part(given[name], decode(entries[name]["value"], fetch_if_wanted))
        values = {name: decode(entries[name]["value"], fetch) for name in plain}
    filling.run()
    for held, table in holding.items():
        note_origin(held, table)
    job.raise_deferred()
    for misfit in misfits if job.rank == 0 else ():
        _log.warning("load: %s", misfit)
    return explaining_gaps(values, gaps)


def _prepare_tables(
    checkpoint: CheckpointReader,
    tables: Targets,
    given: list[str],
    returned: list[str],
    misfits: Misfits,
) -> tuple[Filling, Targets]:
    """Collective. Checks all that the load will read of those objects, and changes no row.

    Returns what fills the tables, and the tables that will then hold their saved rows.
    """
    job = checkpoint.job
    if misfits.strict:
        raise_frozen_capacities(tables)
    standing = standing_of(job, tables)
    fixed = {array: tables[array] for array in standing.fixed}
    filled = _each_once({array: table for array, table in tables.items() if array not in fixed})
    deltas = read_deltas(filled, standing.steps)
    refreshed = {filled[array] for array in deltas}
    checkpoint.verify([*given, *returned], [a.name for a in tables if tables[a] in refreshed])
    if waiting := [name for a in deltas if not filled[a].frozen for name in a.ids.waiting_arrays]:
        checkpoint.verify_arrays(waiting, in_part=True)
    for name, rows in checkpoint.partitions(given).items():
        if tables[checkpoint.manifest.array(name)].partition != rows:
            raise InvalidValueError(
                f"load: {name} is of another graph than the one to fill; create it with ws.open"
            )
    matching = _require_saved_rows(job, fixed, misfits) if fixed else {}
    return Filling(job, "load", filled, deltas, misfits.strict), {**matching, **filled}


def _each_once(tables: Targets) -> Targets:
    """Of the arrays for one table the last counts, under the first name that it was saved by."""
    by_name, once = {array.name: array for array in tables}, {}
    for table, array in {table: array for array, table in tables.items()}.items():
        first = by_name.get(array.first_name, array)
        once[first if tables[first] is table else array] = table
    return once


def _load_part(module: Any, state: dict[str, Any]) -> None:
    for key in [
        key for key, value in state.items() if any(v is _LEFT_OUT for v in tree_leaves(value))
    ]:
        del state[key]
    module.load_state_dict(state, strict=False)


def _require_saved_rows(job: Job, tables: Targets, misfits: Misfits) -> Targets:
    """Collective. They cannot be filled, but the rest of a model around them can be resumed.

    Returns those that hold them.
    """
    with job.vote("load") as vote:
        same = [holds_saved_rows(*pair) for pair in tables.items()]
        differ = vote.greatest(*(not its for its in same))
    for array in itertools.compress(tables, differ.value):
        workers, advice = tables[array].workers, "create it with ws.open"
        with job.vote("load") as vote:
            has_workers = vote.greatest(workers is not None and workers.are_reading())
        if has_workers.value[0]:
            advice = f"end the worker processes that read it, or {advice}"
        with Explaining("load"):
            misfits.note(
                f"{array} {tables[array].why_frozen}, and so is read-only, but it does not hold "
                f"the rows that were saved; {advice}",
                "it stays as it is",
            )
    return dict(itertools.compress(tables.items(), (not its for its in differ.value)))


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
    memory_location: str | Place = "cpu",
) -> dict[str, Any]:
    """Creates a checkpoint's tables, embeddings and graphs.

    Collective. An optimizer's state is left to `load`.

    Args:
        comm: The ranks that are to hold them.
        path: The checkpoint's folder.
        names: The objects to open, if not all.
        memory_type: As for `create_tensor`.
        memory_location: "cpu", "cuda", a `Disk`, or "disk", with which rows stay in the files. With
            the last two, graphs go to host memory.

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
            manifest = checkpoint.manifest
            manifest.objects = with_ids_in_graph(manifest.objects, manifest.arrays)
            wanted = manifest.objects if names is None else names
            chosen = [wanted] if isinstance(wanted, str) else list(wanted)
            for name in chosen:
                checkpoint.entry(name)
            chosen = [n for n in chosen if saved_kind(checkpoint.manifest.objects[n]).opens]
            vote.signature = str(chosen)
        return _open(checkpoint, chosen, memory_type, memory_location)


def _open(
    checkpoint: CheckpointReader, names: list[str], memory_type: str, location: str | Place
) -> dict[str, Any]:
    job, entries = checkpoint.job, {name: checkpoint.entry(name) for name in names}
    on_disk: set[str] = set()
    staying = [entry["value"] for entry in entries.values() if saved_kind(entry).stays_on_disk]
    may_stay = {array for tag, array in arrays_in(staying) if tag == "table"}
    if location == "disk":
        on_disk, location = may_stay, "cpu"
    placement = of_graphs = choose_placement(job, "open", memory_type, location)
    if placement.place is not None:
        of_graphs = choose_placement(job, "open", memory_type, "cpu")
    checkpoint.verify(names, unread=on_disk)
    partitions = checkpoint.partitions(names)

    def new_table(array: SavedArray) -> WholeTensor:
        partition = partitions.get(array.name) or Partition.even(array.count, job.size)
        if array.name in on_disk:
            ids = partial(array.ids.fixed, job, partition)
            return build_on_disk(job, "open", memory_type, partition, array.open, None, ids)
        its = placement if array.name in may_stay else of_graphs
        table = array.ids.new_table(job, array.codec, partition, its, (memory_type, location))
        try:
            Filling(job, "open", {array: table}, {}).run()
        except BaseException:
            table.close()
            raise
        return front_of(table)

    nodes = [entry["value"] for entry in entries.values()]
    tables, made = dict[str, WholeTensor](), dict[object, WholeTensor]()
    for name in (array for tag, array in arrays_in(nodes) if tag == "table"):
        array = checkpoint.manifest.array(name)
        # What was one table under several names is one again.
        if (key := (array.first_name, name in on_disk, partitions.get(name))) not in made:
            made[key] = new_table(array)
            note_origin(array, table_of(made[key], name))
        tables[name] = made[key]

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
