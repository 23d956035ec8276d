"""ci/gpu.sh has to work at the first try, since time on a GPU is rare."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import MODULES
from support import simulator
from support.process import python

ROOT = Path(__file__).parents[1]
GPU_BENCHMARKS = [name for name in MODULES if name.startswith("gpu_")]

# One fails, the next never ends, and the step after them must still get its time.
HANGING_TESTS = """
import os, signal, time, pytest
@pytest.mark.parametrize("case", range(12))
def test_fails(case):
    assert "this side" == "that side"
def test_hangs():
    if os.environ["INTERRUPT"] == "missed":  # like one that comes just before Python sleeps
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    open("hangs", "w").close()
    time.sleep(600)
"""
STEPS = """
SCRATCH=$PWD report=$PWD/trial part=trial machine=trial slowness=1
source "$0"
eval "really_$(declare -f ends_by)"
ends_by() {  # time runs out when the last test hangs, however slow the machine is
  if (($1 < 0)); then really_ends_by "$1" $((SECONDS + 2)); return; fi  # the wait after a signal
  while kill -0 "$1" 2>/dev/null; do rm hangs 2>/dev/null && return 1; sleep 0.1; done
}
step 20 Tests "$1" -m pytest -q --no-summary -p support.early_failures --early-failures
step 20 Later true
conclude
"""


@pytest.mark.parametrize("part", ["first", "speed", "ranks", "preemption", "sweep", "cards"])
def test_the_steps_of_a_part_fit_in_ten_minutes(part):
    listed = subprocess.check_output([ROOT / "ci/gpu.sh", "--list", part], text=True)
    seconds = [int(line.split()[0]) for line in listed.splitlines()]
    assert len(seconds) > 1
    assert sum(seconds) <= 570


@pytest.mark.parametrize("interrupt", ["seen", "missed"])
def test_a_step_that_is_stopped_keeps_every_failure(tmp_path, monkeypatch, interrupt):
    monkeypatch.setenv("INTERRUPT", interrupt)
    (tmp_path / "test_trial.py").write_text(HANGING_TESTS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    # A suite that runs in a script's background has SIGINT ignored, which bash cannot undo.
    bash = "env", "--default-signal=INT", "bash"
    command = [*bash, "-c", STEPS, ROOT / "ci/gpu_steps.sh", sys.executable]
    assert subprocess.run(command, cwd=tmp_path, timeout=200).returncode == 1
    report = (tmp_path / "trial.md").read_text()
    assert "| Tests | FAILED: its time ran out |" in report
    assert "| Later | passed |" in report
    assert report.count("FAILED test_trial.py::test_fails") == 12
    assert report.count('assert "this side" == "that side"') == 1


def test_the_script_runs_every_gpu_benchmark():
    script = (ROOT / "ci/gpu.sh").read_text()
    assert [name for name in GPU_BENCHMARKS if name not in script] == []


@pytest.mark.skipif(not simulator.ACTIVE, reason="`make test-simulated` runs it")
@pytest.mark.parametrize("name", GPU_BENCHMARKS)
def test_a_benchmark_runs(name):
    """Each checks its results before it times anything."""
    done = python("-m", "benchmarks", "--quick", name, cwd=ROOT)
    assert done.returncode == 0, done.stderr
