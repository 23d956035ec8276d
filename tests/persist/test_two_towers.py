"""examples/two_towers.py, which ends by starting run_exported.py."""

import importlib
from pathlib import Path

import pytest

from support.values import shared_file


def test_a_follower_answers_with_whole_saves_while_its_trainer_is_killed(
    monkeypatch, capsys, forked_ranks
):
    pytest.importorskip("faiss")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    report = importlib.import_module("two_towers").main(shared_file("online_retail"), 8, 8)
    assert "the trainer was killed" in capsys.readouterr().out
    assert report.saves == sorted(report.saves)
    assert report.saves[-1] == 8
    assert report.updates > 0
    assert report.index_is_in_step
    assert report.answers > 0
    assert report.answers_of_no_save == 0
    assert report.recall > report.popular_recall > 0.04
    assert report.export_error < 1e-6
