import runpy
from pathlib import Path

import pytest

from support.values import shared_file

EXAMPLE = Path(__file__).parents[2] / "examples/knowledge_graph.py"


def test_complex_on_two_ranks_ranks_as_in_plain_torch(pool):
    def score(comm, folder, plain=False):
        return runpy.run_path(str(EXAMPLE))["main"](None if plain else comm, folder, epochs=2)

    folder = shared_file("codex_s")
    first, second = pool.run(score, "cpu", 2, folder=folder)
    (plain,) = pool.run(score, "cpu", 1, folder=folder, plain=True)
    assert first == second == pytest.approx(plain, abs=1e-4)
    assert plain > 0.15  # by chance it is 0.004
