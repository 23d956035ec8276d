"""A run that SIGTERM stops goes on to the result of an unbroken one."""

import os
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.commands import files
from wholestore.apps.cli.main import main
from wholestore.apps.training.dataset import planted_communities
from wholestore.apps.training.settings import Settings, StoppedError


@pytest.fixture
def settings(tmp_path):
    data = planted_communities(0, nodes=120, classes=4)
    data.train_idx, data.val_idx, data.test_idx = np.split(np.arange(120), [60, 90])
    data.edge_index = data.edge_index[:, ::6]
    np.savez(tmp_path / "data.npz", **vars(data))
    options = {"hidden": 8, "train_embedding": True, "output": tmp_path / "run"}
    return Settings(tmp_path / "data.npz", "sage", "auto", "cpu", [3, 2], 8, 2, 0, **options)


def train(comm, settings, signal_at=None):
    """The last rank alone is signalled, as it fetches that batch. Gives all that was learned."""
    from wholestore.apps.training.trainer import GnnTrainer

    trainer, fetched = GnnTrainer(comm, settings), []
    fetch = trainer.task.fetch

    def counted(batch):
        if len(fetched) == signal_at and comm.rank == comm.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        fetched.append(None)
        return fetch(batch)

    trainer.task.fetch = counted
    report = trainer.run()
    history = report.losses, report.validation_scores, report.best_epoch, report.test_accuracy
    return (*history, report.shares), [*trainer.model.parameters(), trainer.task.x.table[:]]


def check_stops(comm, settings, moments):
    whole, weights = train(comm, replace(settings, output=None))
    for moment in moments:
        with pytest.raises(StoppedError, match="the same command goes on"):
            train(comm, settings, moment)
    resumed, its_weights = train(comm, settings)
    assert resumed == whole
    torch.testing.assert_close(its_weights, weights, rtol=0, atol=0)


@pytest.mark.backends("cpu", "simulated")
def test_stops_in_training_validation_and_between_epochs(comm, settings):
    """An epoch has four steps, and validation and testing two batches each."""
    # Step 1; step 4; validation's first batch; its last; step 8; the test's first batch.
    check_stops(comm, replace(settings, batch_size=16 // comm.size), [0, 2, 0, 1, 2, 2])


@pytest.mark.backends("cpu")
def test_links_go_on_too(comm, settings):
    check_stops(comm, replace(settings, task="link", batch_size=32), [1, 4])


@pytest.mark.backends("cpu")
def test_typed_links_with_times_go_on_from_a_stop_while_they_are_ranked(comm, tmp_path):
    rows = [["user", "item", "at"], *([f"u{t % 13}", f"i{t * t % 17}", t] for t in range(100))]
    settings = files(comm, tmp_path, "e", "--typed", "--time=at", e=rows)
    changes = {"task": "link", "fanouts": [3], "hidden": 8, "batch_size": 64 // comm.size}
    check_stops(comm, replace(settings, **changes), [0, 1, 1])


def test_three_ranks_round_alike_after_a_stop(pool, settings):
    pool.run(check_stops, "cpu", 3, settings=replace(settings, hidden=32), moments=[2])


def test_a_stopped_epoch_is_finished_on_fewer_ranks(pool, settings):
    def stop(comm):
        with pytest.raises(StoppedError, match="after step 2,"):
            train(comm, settings, 1)

    def losses(comm, **changes):
        return train(comm, replace(settings, batch_size=16, **changes))[0][0]

    settings = replace(settings, dropout=0.0)
    pool.run(stop, "cpu", 2)
    (resumed,), (whole,) = (pool.run(losses, "cpu", 1, **c) for c in ({}, {"output": None}))
    assert resumed == pytest.approx(whole, rel=0.02)  # the samples depend on the ranks' parts


def test_the_command_saves_and_exits_with_143(settings, capfd):
    """Only the parent is signalled, as by Kubernetes. ci/preempt.py tries many moments."""

    def signal_after_an_epoch():
        while not ended.wait(0.01):
            if (settings.output / "latest/manifest.json").exists():
                return os.kill(os.getpid(), signal.SIGTERM)

    ended, options = threading.Event(), ["--ranks=2", "--epochs=999", f"--output={settings.output}"]
    (watcher := threading.Thread(target=signal_after_an_epoch)).start()
    try:
        assert main(["train", str(settings.data), *options]) == 143
    finally:
        ended.set()
        watcher.join()
    said = capfd.readouterr().err
    assert said.count("wholestore: stopped by SIGTERM after step") == 1
    assert "\r" not in said
