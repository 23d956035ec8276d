"""Writing a checkpoint, at once or behind the caller."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, overload

from wholestore.checks import size_text
from wholestore.comm.channel import Channel
from wholestore.comm.communicator import Communicator, job_of, live_job
from wholestore.comm.job import Job
from wholestore.comm.saver import PendingSave, raise_unseen
from wholestore.comm.vote import Vote
from wholestore.errors import FileError, OutOfMemoryError
from wholestore.filesystem import exists_now, make_durable
from wholestore.formats.open import PathLike, as_path
from wholestore.formats.source import naming
from wholestore.memory.memory_check import require_memory
from wholestore.persist.objects.arguments import check_table, entry_for, named_objects
from wholestore.persist.stored import folder as data_folders
from wholestore.persist.stored.manifest import Manifest
from wholestore.persist.stored.values import Array
from wholestore.persist.writing.array_diff import ArrayDiff
from wholestore.persist.writing.by_rank import keep_each_ranks
from wholestore.persist.writing.disk_tables import Linked, LinkedTables
from wholestore.persist.writing.incremental import Increment
from wholestore.persist.writing.own_rows import OwnRows, add_keys, joined, room_to_join
from wholestore.persist.writing.part_writer import PartWriter
from wholestore.table.front.dtensors import is_dtensor
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.origins import Origin
from wholestore.table.table import Table, pausing_workers
from wholestore.tracing import traced


@overload
def save(
    path: PathLike,
    objects: Mapping[str, Any],
    *,
    comm: Communicator | None = None,
    wait: Literal[False],
    incremental: bool = False,
) -> PendingSave: ...
@overload
def save(
    path: PathLike,
    objects: Mapping[str, Any],
    *,
    comm: Communicator | None = None,
    wait: bool = True,
    incremental: bool = False,
) -> PendingSave | None: ...
@traced("save")
def save(
    path: PathLike,
    objects: Mapping[str, Any],
    *,
    comm: Communicator | None = None,
    wait: bool = True,
    incremental: bool = False,
) -> PendingSave | None:
    """Saves tables, embeddings, graphs, anything with a `state_dict`, and plain values.

    Collective. A checkpoint that is in the folder stays whole until the new one is on the disk. It
    first waits for this job's background save, and for another job's save to the same folder.

    Args:
        path: A folder that every rank sees.
        objects: What to save, by name. Of modules and optimizers, rank 0's dense tensors are saved,
            and FSDP's are joined in its host memory. Anything else that differs by rank is saved
            for each.
        comm: The tables' communicator, if that is a split one.
        wait: With False, it returns once each rank has copied its rows into host memory, and
            writes that copy in the background.
        incremental: Whether to write only the rows that differ from the folder's checkpoint, and
            with `wait=False` to copy only those. It keeps 8 bytes of host memory for each row.

    Returns:
        With `wait=False`, the save that is under way. Otherwise None.

    Raises:
        FileError: A file cannot be written, or another job has been saving there for half the
            communicator's timeout. A background save's error comes from its `wait()`, or else from
            the next load of its folder, the next save once that is written, or `finalize()`.
        OutOfMemoryError: With `wait=False`, a host has no room for the copy.
        InvalidTypeError: An object cannot be saved, and given back as it is, without pickle.
        InvalidValueError: A value is nested more than 100 deep.

    Example:
        >>> saving = ws.save("run", {"model": model, "step": 7}, wait=False, incremental=True)
        >>> saving.wait()
    """
    job = live_job("save") if comm is None else job_of(comm, "save")
    with job.section("save"), ExitStack() as held:
        return _save(job, path, objects, wait, incremental, held)


def _save(
    job: Job,
    path: PathLike,
    objects: Mapping[str, Any],
    wait: bool,
    incremental: bool,
    held: ExitStack,
) -> PendingSave | None:
    with job.vote("save") as vote:
        folder = as_path(path) if wait else as_path(path).absolute()
        failed = job.saver.await_earlier(folder)
        any_failed = vote.greatest(len(failed))
        job.runtime.synchronize()  # which makes this vote a barrier
        job.raise_deferred()
        things, arrays = named_objects(objects), dict[str, Array]()
        entries = {name: entry_for(name, thing, arrays) for name, thing in things.items()}
        tables = {n: table_of(a, n) for n, a in arrays.items() if isinstance(a, WholeTensor)}
        for name, table in tables.items():
            check_table(job, name, table)
        of_fsdp = {name: arrays.pop(name) for name in list(arrays) if is_dtensor(arrays[name])}
        own = {n: OwnRows.of(a) for n, a in arrays.items() if job.rank == 0 or n in tables}
        copies = room_to_join(job, of_fsdp)
        add_keys(own, tables)
        first_names: dict[Table, str] = {}
        for name, table in tables.items():
            if (first := first_names.setdefault(table, name)) != name:
                own[name].layout["same_as"] = first
        linked = LinkedTables(tables, own)
        vote.signature = f"{list(entries)}, tables { {n: t.number for n, t in tables.items()} }"
        vote.signature += f", DTensors {list(of_fsdp)}" * bool(of_fsdp)
        vote.signature += ", wait=False" * (not wait) + ", incremental=True" * bool(incremental)
    own |= joined(of_fsdp, copies)
    held.enter_context(pausing_workers(job, "save", tables.values()))
    by_rank = keep_each_ranks(job, things, entries, arrays)
    saving = _Save(folder, entries, own, by_rank, linked)
    for name, table in tables.items():
        if not table.frozen:  # which would then take whatever rows the folder comes to hold
            saving.origins[name] = table.origins.add(folder, Origin(None, table.stamp, False))
    with ExitStack() as on_failure:
        on_failure.push(saving)
        if incremental:
            saving.compare(job, tables)
        if not wait and not any_failed.value[0]:
            return _start(job, saving, on_failure)
        saving.write(job.channel)
    if any_failed.value[0]:
        with job.vote("save"):
            raise_unseen(failed, f"This save, to {folder}, was written")
    return None


@dataclass
class _Save:
    """At the end of its `with` block it lets go of the folder and of its rows."""

    folder: Path
    objects: dict[str, Any]
    own: dict[str, OwnRows]
    by_rank: dict[str, OwnRows]  # of objects that differ by rank. Rank 0's are in `own`
    linked: LinkedTables
    origins: dict[str, Origin] = field(default_factory=dict)
    increment: Increment | None = None
    _locks: ExitStack = field(default_factory=ExitStack)
    _data: str = ""  # the new data folder
    _like: str = ""
    _is_draft: bool = False  # on rank 0, until the manifest is being put in force

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._locks:
            self.linked.release()
            self.own, self.by_rank, self.increment = {}, {}, None  # or a traceback would keep them
            if self._is_draft and isinstance(error, Exception):
                data_folders.abandon(self.folder, self._data)

    def compare(self, job: Job, tables: Mapping[str, Table]) -> None:
        """Collective, on the caller's thread, since the rows are read where they lie."""
        old = self._begin(job.channel, needs_old=True)
        self.increment = Increment(job, os.path.realpath(self.folder), old, self.own, tables)

    @property
    def diffs(self) -> dict[str, ArrayDiff]:
        return self.increment.diffs if self.increment else {}

    def bytes_to_capture(self) -> int:
        return sum(
            found.bytes_to_capture(rows) if (found := self.diffs.get(n)) else rows.tensor.nbytes
            for n, rows in (self.own | self.by_rank).items()
        )

    def capture(self) -> None:
        """Copies what it will write."""
        for own in self.own, self.by_rank:
            for name, rows in own.items():
                found = self.diffs.get(name)
                own[name] = found.captured(rows) if found else rows.captured()

    def write(self, channel: Channel) -> None:
        """Collective."""
        if not self._data:
            self._begin(channel, needs_old=False)
        manifest = self._write_files(channel)
        with Vote(channel, "save"):
            self._is_draft = False
            if channel.rank == 0:
                data_folders.commit(manifest, self._data)
        for name, origin in self.origins.items():
            origin.mark = manifest.array(name).mark

    def _begin(self, channel: Channel, needs_old: bool) -> Manifest | None:
        with Vote(channel, "save") as vote:
            data, old, like = "", None, ""
            if channel.rank == 0:  # the others wait meanwhile
                data, old, like = data_folders.begin(self.folder, self._locks, channel.timeout / 2)
                self._data, self._is_draft = data, True
            contents = old.contents() if old and needs_old else None
            begun = vote.share((str(self.folder.absolute()), data, contents, like))
        seen_by_rank_zero, self._data, contents, self._like = begun.value[0]
        with Vote(channel, "save"):
            if not exists_now(self.folder / self._data):
                raise FileError(
                    f"rank 0 saves to {seen_by_rank_zero}, but this rank's "
                    f"{self.folder.absolute()} is not that folder; the ranks do not see one file "
                    "system there"
                )
        return Manifest(self.folder, **contents) if contents else None

    def _write_files(self, channel: Channel) -> Manifest:
        own, increment, diffs, steps = self.own, self.increment, self.diffs, {}
        with Vote(channel, "save") as vote:
            writer = PartWriter(self.folder, f"{self._data}/rank{channel.rank}", self._like)
            for name, rows in (own | self.by_rank).items():
                if name not in diffs:
                    writer.add(name, rows)
                elif not diffs[name].reused:
                    steps[name] = diffs[name].write(writer, rows, channel.rank)
            writer.flush()  # those are likely to be replaced sooner, and their files with them
            for name, diff in diffs.items():
                if diff.reused:
                    steps[name] = diff.write(writer, own[name], channel.rank)
            writer.flush()
            linked = self.linked.link(self.folder, self._data, channel, self._like)
            with naming(self.folder / self._data):
                make_durable(self.folder / self._data)
            own_layouts = {name: rows.layout for name, rows in self.by_rank.items()}
            everyones = vote.share((writer.files, writer.parts, writer.changes, own_layouts, steps))
            all_linked = vote.share(linked)
        files, parts, changes, others_layouts, all_steps = zip(*everyones.value, strict=True)
        manifest = Manifest(self.folder, self.objects, {}, {})
        layouts = {name: rows.layout for name, rows in own.items()}
        layouts |= {name: layout for its in others_layouts for name, layout in its.items()}
        for name, layout in layouts.items():
            entry = layout | {"parts": [part for its in parts for part in its.get(name, ())]}
            changed_rows = [change for its in changes for change in its.get(name, ())]
            manifest.arrays[name] = entry | ({"changes": changed_rows} if changed_rows else {})
        written = {file: entry for its in files for file, entry in its.items()}
        known = written | (increment.old.files if increment and increment.old else {})
        known |= self.linked.add_to(manifest, [Linked(*its) for its in all_linked.value])
        if increment is not None:
            increment.add_history(manifest, all_steps)
        manifest.files |= {
            f: known[f] for f in manifest.files_of(manifest.arrays, with_history=True)
        }
        if increment is not None:
            with Vote(channel, "save"):
                increment.remember(manifest, own, written)
        return manifest


def _start(job: Job, saving: _Save, on_failure: ExitStack) -> PendingSave:
    try:
        require_memory(job, "save", "cpu", size := saving.bytes_to_capture())
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"{error}. With wait=False each rank holds a copy of its rows, here {size_text(size)}; "
            "a save with wait=True needs none"
        ) from None
    channel = job.saver.connect(job.store)

    def write() -> None:
        with saving:
            saving.write(channel)

    with channel.committed("save"):  # a rank that is interrupted here must not be waited for
        with job.vote("save"):  # so no rank writes to rows that another has yet to copy
            saving.capture()
        on_failure.pop_all()
        return job.saver.start(os.path.realpath(saving.folder), write)
