"""One checkpoint, as all ranks of a job read it together."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from wholestore.comm.job import Job
from wholestore.comm.saver import raise_failed_save
from wholestore.device.host import CPU
from wholestore.errors import FileError, InvalidValueError
from wholestore.formats.open import PathLike, as_path
from wholestore.formats.source import naming
from wholestore.memory.partition import Partition
from wholestore.persist.objects.kinds import saved_kind
from wholestore.persist.reading.by_rank import copy_for
from wholestore.persist.stored import originals
from wholestore.persist.stored.manifest import Manifest, copies
from wholestore.persist.stored.values import arrays_in
from wholestore.table.front.dtensors import is_dtensor, sharded_like


@contextmanager
def reading(job: Job, operation: str, path: PathLike) -> Iterator["CheckpointReader"]:
    """Collective. Rank 0 chooses the checkpoint, and keeps saves from removing it meanwhile."""
    with ExitStack() as holding:
        with job.vote(operation) as vote:
            raise_failed_save(folder := as_path(path))
            held = holding.enter_context(Manifest.read(folder)) if job.rank == 0 else None
            contents = vote.share(held.contents() if held and job.size > 1 else None)
        yield CheckpointReader(job, operation, held or Manifest(folder, **contents.value[0]))  # type: ignore[arg-type]


class CheckpointReader:
    def __init__(self, job: Job, operation: str, manifest: Manifest) -> None:
        self.job, self.operation, self.manifest = job, operation, manifest

    def entry(self, name: str) -> Any:
        """This rank's, of an object that differed by rank."""
        objects = self.manifest.objects
        if name not in objects:
            raise InvalidValueError(
                f"{self.manifest.folder} has no {name!r}; it holds {list(objects)}"
            )
        return copy_for(objects[name], self.job)

    def verify(self, names: Iterable[str], unread: Collection[str] = ()) -> None:
        """Collective. The objects' `unread` arrays are left to be checked as they are read."""
        job, manifest = self.job, self.manifest
        with job.vote(self.operation):
            if job.rank > 0 and not manifest.is_in_its_folder():
                raise FileError(
                    f"{manifest.folder} does not hold the checkpoint that rank 0 reads. All ranks "
                    "must pass one folder, and see one file system"
                )
            nodes = [copy["value"] for name in names for copy in copies(manifest.objects[name])]
            arrays = [array for _, array in arrays_in(nodes)]
            for file in (files := manifest.files_of(arrays)):
                manifest.data.check_size(file)
            passed = self._check_originals(files)
        for path, status in passed if job.rank == 0 else ():
            originals.trust(path, status)
        self.verify_arrays([array for array in arrays if array not in unread], bool(unread))

    def _check_originals(self, files: Iterable[str]) -> list[tuple[Path, os.stat_result]]:
        """This rank's share of the check. Returns those that had to be read."""
        job, entries, read = self.job, self.manifest.files, []
        for place, file in enumerate(file for file in files if "original" in entries[file]):
            with naming(path := self.manifest.folder / file):
                turn = (job.rank - place) % job.size
                if status := originals.check(path, entries[file], turn, job.size):
                    read.append((path, status))
        return read

    def verify_arrays(self, names: Collection[str], in_part: bool) -> None:
        """Collective. The ranks share the reading of their files, or `in_part` of their blocks."""
        job, manifest = self.job, self.manifest
        with job.vote(self.operation):
            keys = defaultdict[str, set[str]](set)
            for array in manifest.with_their_ids(names):
                for file, key in array.tensors():
                    keys[file].add(key)
            for file in manifest.files_of(names)[job.rank :: job.size]:
                if in_part and "checksums" in manifest.files[file]:
                    for key in keys[file]:
                        manifest.data.verify_tensor(file, key)
                elif "original" not in manifest.files[file]:  # which `verify` has checked
                    manifest.data.verify(file)

    def partitions(self, names: Iterable[str]) -> dict[str, Partition]:
        """Collective. Of the objects' tables that their kinds do not divide evenly."""
        job = self.job
        own: dict[str, int] = {}
        with job.vote(self.operation) as vote:
            for entry in map(self.entry, names):
                own |= saved_kind(entry).row_ends(entry["value"], self, job.rank, job.size)
            ends = vote.share(own)
        return {array: Partition((0, *(each[array] for each in ends.value))) for array in own}

    def shape(self, array: str) -> list[int]:
        return list(self.manifest.array(array).shape)

    def number(self, array: str, row: int) -> int:
        number = torch.empty(1, dtype=torch.int64, device=CPU)
        self.manifest.array(array).read(row, number)
        return int(number)

    def dense(self, tag: str, array: str, own: torch.Tensor | None = None) -> Any:
        """Into the object's own tensor where that fits, so that a large model is not held twice."""
        saved = self.manifest.array(array)
        dtype, shape = saved.dtype, saved.shape
        fits = own is not None and own.dtype == dtype and own.is_contiguous()
        fits = fits and not is_dtensor(own)
        read = own if own is not None and fits else torch.empty(shape, dtype=dtype, device=CPU)
        saved.read(0, read)
        if own is not None and not fits:
            own.copy_(read := sharded_like(own, read))
        return read.numpy() if tag == "ndarray" else read
