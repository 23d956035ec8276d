"""Writing a checkpoint, at once or behind the caller."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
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
from wholestore.memory.budget import require_memory
from wholestore.persist import folder as data_folders
from wholestore.persist.by_rank import keep_each_ranks
from wholestore.persist.fsdp import joined, room_to_join
from wholestore.persist.increments import Difference, Fingerprints, Increment
from wholestore.persist.keyed import add_keys
from wholestore.persist.manifest import Manifest
from wholestore.persist.objects import check_objects, check_table, entry_for
from wholestore.persist.parts import PartWriter
from wholestore.persist.shards import Shard
from wholestore.persist.tree import Array
from wholestore.store.table import Table
from wholestore.tensor.dtensors import is_dtensor
from wholestore.tensor.whole_tensor import WholeTensor, table_of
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
        incremental: Whether to write only the rows that differ from the folder's checkpoint. It
            keeps 8 bytes of host memory for each row.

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
        things, arrays = check_objects(objects), dict[str, Array]()
        entries = {name: entry_for(name, thing, arrays) for name, thing in things.items()}
        tables = {n: table_of(a, n) for n, a in arrays.items() if isinstance(a, WholeTensor)}
        for name, table in tables.items():
            check_table(job, name, table)
        of_fsdp = {name: arrays.pop(name) for name in list(arrays) if is_dtensor(arrays[name])}
        shards = {n: Shard.of(a) for n, a in arrays.items() if job.rank == 0 or n in tables}
        copies = room_to_join(job, of_fsdp)
        add_keys(shards, tables)
        first_names: dict[Table, str] = {}
        for name, table in tables.items():
            if (first := first_names.setdefault(table, name)) != name:
                shards[name].layout["same_as"] = first
        vote.signature = f"{list(entries)}, tables { {n: t.number for n, t in tables.items()} }"
        vote.signature += f", DTensors {list(of_fsdp)}" * bool(of_fsdp)
        vote.signature += ", wait=False" * (not wait) + ", incremental=True" * bool(incremental)
        additions = [table.shards.additions for table in tables.values()]
        has_workers = vote.greatest(any(each.may_have_workers for each in additions))
    shards |= joined(of_fsdp, copies)
    if has_workers.value[0]:
        with job.vote("save"):  # only now, since another rank may have been adding
            if job.rank == 0:
                lock = next(each.table_lock for each in additions if each.table_lock)
                held.enter_context(lock.of_all_tables("save"))
    own = keep_each_ranks(job, things, entries, arrays)
    remembered = job.saver.fingerprints if incremental else None
    saving = _Save(folder, entries, shards, own, remembered)
    if not wait and not any_failed.value[0]:
        return _start(job, saving)
    saving.write(job.channel)
    if any_failed.value[0]:
        with job.vote("save"):
            raise_unseen(failed, f"This save, to {folder}, was written")
    return None


@dataclass
class _Save:
    folder: Path
    objects: dict[str, Any]
    shards: dict[str, Shard]
    own: dict[str, Shard]  # of objects that differ by rank. Rank 0 has its own among the shards
    remembered: dict[str, Fingerprints] | None  # for an incremental save

    def write(self, channel: Channel) -> None:
        """Collective."""
        with ExitStack() as cleanup:
            cleanup.callback(self.shards.clear)  # or an error's traceback would keep the copy
            cleanup.callback(self.own.clear)
            with Vote(channel, "save") as vote:
                data, old, like = "", None, ""
                if channel.rank == 0:  # the others wait meanwhile
                    data, old, like = data_folders.begin(self.folder, cleanup, channel.timeout / 2)
                contents = old.contents() if old and self.remembered is not None else None
                begun = vote.share((str(self.folder.absolute()), data, contents, like))
            seen_by_rank_zero, data, contents, like = begun.value[0]
            try:
                self._check_folder(channel, data, seen_by_rank_zero)
                old = Manifest(self.folder, **contents) if contents else None
                manifest = self._write_files(channel, data, old, like)
            except Exception:
                if channel.rank == 0:
                    data_folders.abandon(self.folder, data)
                raise
            with Vote(channel, "save"):
                if channel.rank == 0:
                    data_folders.commit(manifest, data)

    def _check_folder(self, channel: Channel, data: str, seen_by_rank_zero: str) -> None:
        with Vote(channel, "save"):
            if not exists_now(self.folder / data):
                raise FileError(
                    f"rank 0 saves to {seen_by_rank_zero}, but this rank's "
                    f"{self.folder.absolute()} is not that folder; the ranks do not see one file "
                    "system there"
                )

    def _write_files(
        self, channel: Channel, data: str, old: Manifest | None, like: str
    ) -> Manifest:
        shards, increment, differences = self.shards, None, dict[str, Difference]()
        if self.remembered is not None:
            increment = Increment(channel, self.remembered, os.path.realpath(self.folder))
            differences = increment.compare(old, shards)
        with Vote(channel, "save") as vote:
            writer = PartWriter(self.folder, f"{data}/rank{channel.rank}", like)
            for name, shard in (shards | self.own).items():
                if name not in differences:
                    writer.add(name, shard)
            writer.flush()  # those are likely to be replaced sooner, and their files with them
            for name, (reuse, changed) in differences.items():
                writer.reuse(name, reuse.parts, reuse.changes)
                writer.add(name, shards[name], reuse.rows)
                writer.add_changes(name, shards[name], changed)
            writer.flush()
            with naming(self.folder / data):
                make_durable(self.folder / data)
            own_layouts = {name: shard.layout for name, shard in self.own.items()}
            everyones = vote.share((writer.files, writer.parts, writer.changes, own_layouts))
        files, parts, changes, others_layouts = zip(*everyones.value, strict=True)
        manifest = Manifest(self.folder, self.objects, {}, {})
        layouts = {name: shard.layout for name, shard in shards.items()}
        layouts |= {name: layout for its in others_layouts for name, layout in its.items()}
        for name, layout in layouts.items():
            entry = layout | {"parts": [part for its in parts for part in its.get(name, ())]}
            changed_rows = [change for its in changes for change in its.get(name, ())]
            manifest.arrays[name] = entry | ({"changes": changed_rows} if changed_rows else {})
        written = {file: entry for its in files for file, entry in its.items()}
        known = written | (old.files if old else {})
        manifest.files = {file: known[file] for file in manifest.files_of(manifest.arrays)}
        if increment is not None:
            with Vote(channel, "save"):
                increment.remember(manifest, shards, written)
        return manifest


def _start(job: Job, saving: _Save) -> PendingSave:
    size = sum(shard.rows.nbytes for shard in (saving.shards | saving.own).values())
    try:
        require_memory(job, "save", "cpu", size)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"{error}. With wait=False each rank holds a copy of its rows, here {size_text(size)}; "
            "a save with wait=True needs none"
        ) from None
    channel = job.saver.connect(job.store)
    with channel.committed("save"):  # a rank that is interrupted here must not be waited for
        with job.vote("save"):  # so no rank writes to rows that another has yet to copy
            saving.shards = {name: shard.captured() for name, shard in saving.shards.items()}
            saving.own = {name: shard.captured() for name, shard in saving.own.items()}
        return job.saver.start(os.path.realpath(saving.folder), lambda: saving.write(channel))
