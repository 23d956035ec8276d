"""A kill or a full disk at each step of each kind of save leaves one whole checkpoint."""

import errno
import json
import os
import shutil
import signal
import traceback
from pathlib import Path

import pytest
import torch

import wholestore as ws
from support.chains import save_uncompacted
from support.forked import ForkedRanks
from support.values import assert_same, everything, random_rows
from wholestore.persist.writing import part_writer

OLD, NEW = 2, 3
KINDS = {
    "plain": {},
    "background": {"wait": False},
    "incremental": {"incremental": True},
    "compacting in the background": {"incremental": True, "wait": False},
}
WRITES = [(part_writer, "write_data_file"), (os, "fsync"), (os, "replace"), (Path, "touch")]
REMOVALS = [(Path, "unlink"), (Path, "rmdir")]


def rows_at(step, kind):
    rows = random_rows(400, 16)
    rows[:: 1 if step == NEW and "compacting" in kind else 100] += step
    return rows


def save_step(comm, path, step, kind, options):
    table, bias = ws.from_tensor(comm, rows_at(step, kind)), torch.full((3,), step)
    things = {"table": table, "bias": bias, "step": step}
    save_uncompacted(path, things, **{"incremental": False, **options})


def saved_step(comm, path, kind):
    opened = ws.open(comm, path)
    assert_same(everything(opened["table"]), rows_at(opened["step"], kind))
    assert opened["bias"].tolist() == [opened["step"]] * 3
    return opened["step"]


def save_with_a_fault(comm, path, kind, victim=None, stage=None, fault=None):
    """Runs `fault` before the victim's disk operation number `stage`. Gives their names."""
    names = []
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in WRITES + REMOVALS:

            def faulty(*arguments, name=name, real=getattr(owner, name)):  # noqa: B008
                names.append(name)
                if comm.rank == victim and len(names) - 1 == stage:
                    fault()
                return real(*arguments)

            patch.setattr(owner, name, faulty)
        save_step(comm, path, NEW, kind, KINDS[kind])
    return names


@pytest.fixture
def stages(pool, tmp_path, kind):
    """Each rank's disk operations, with a folder for each and the step that it must then hold."""
    start = tmp_path / "start"
    for step in (1, OLD):
        options = {"incremental": "incremental" in KINDS[kind]}
        pool.run(save_step, "cpu", 2, path=start, step=step, kind=kind, options=options)
    trial = shutil.copytree(start, tmp_path / "trial")
    by_rank = pool.run(save_with_a_fault, "cpu", 2, path=trial, kind=kind)
    table = json.loads((trial / "manifest.json").read_text())["arrays"]["table"]
    assert ("changes" in table) == (kind == "incremental")
    assert len(by_rank[0]) >= 11
    assert len(by_rank[1]) == 3
    return [
        (rank, stage, name, shutil.copytree(start, tmp_path / f"{rank}-{stage}"), step)
        for rank, names in enumerate(by_rank)
        for stage, name in enumerate(names)
        for step in [NEW if "replace" in names[:stage] else OLD]
    ]


def assert_the_next_save_works(comm, path, kind):
    save_step(comm, path, NEW + 1, kind, KINDS[kind])
    assert saved_step(comm, path, kind) == NEW + 1
    left = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
    assert left == {"manifest.json", *json.loads((path / "manifest.json").read_text())["files"]}


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_at_each_stage_keeps_a_whole_checkpoint(pool, stages, kind):
    def run(comm):
        for victim, stage, name, path, step in stages:
            if name in (name for _, name in WRITES):
                with pytest.raises(ws.FileError, match=f"rank {victim}.*No space left"):
                    save_with_a_fault(comm, path, kind, victim, stage, fill_the_disk)
                assert saved_step(comm, path, kind) == step
                assert_the_next_save_works(comm, path, kind)

    pool.run(run, "cpu", 2)


def save_until_killed(path, kind, victim, stage):
    """Two ranks forked from a process that has already imported torch."""
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            os.environ["TORCHELASTIC_RESTART_COUNT"] = f"{victim}-{stage}"
            try:
                comm = ws.init(device="cpu", timeout=30)
                save_with_a_fault(
                    comm, path, kind, victim, stage, lambda: os.kill(os.getpid(), signal.SIGKILL)
                )
                os._exit(0)
            except ws.CommunicationError:
                os._exit(3)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        children.append(child)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_at_each_stage_keeps_a_whole_checkpoint(pool, stages, kind):
    with ForkedRanks(1) as parent:
        outcomes = [
            parent.run(save_until_killed, path, kind, victim, stage, limit=60)[0]
            for victim, stage, _, path, _ in stages
        ]
    for index, ((victim, *_), statuses) in enumerate(zip(stages, outcomes, strict=True)):
        # Rank 0's last operation removes the lock, when the other has finished.
        finished = victim == 0 and stages[index + 1][0] == 1
        assert (statuses[victim], statuses[1 - victim]) == (-signal.SIGKILL, 3 * (not finished))

    def check(comm):
        for *_, path, step in stages:
            assert saved_step(comm, path, kind) == step
            assert_the_next_save_works(comm, path, kind)

    pool.run(check, "cpu", 1)
