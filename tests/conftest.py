"""A test that takes `comm` runs on every rank of a job, once for each backend.

`@pytest.mark.ranks(1, 3)` chooses the sizes of the job, 2 by default, and `@pytest.mark.backends`
narrows the backends, where "simulated" is the cuda backend on the simulated GPU alone, with a
card for each rank. A test that takes `place` also runs for each memory type and location.
"""

import gc
import os
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch

from support import frozen, simulator
from support.forked import ForkedRanks
from support.ranks import Place, RankPool, why_unavailable

pytest_plugins = ["support.early_failures", "support.selection"]

MEMORY_TYPES = ("continuous", "chunked", "hierarchy", "distributed")
QUICK_START = Path(__file__).parent / "support/quick_start"


def pytest_addoption(parser):
    parser.addoption("--backends", default="cpu,emulated,cuda", help="those to test, with commas")
    parser.addoption("--max-ranks", type=int, default=4, help="run larger jobs with this many")
    parser.addoption("--min-ranks", type=int, default=1, help="leave out smaller jobs")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts): the sizes of the jobs that run a test")
    config.addinivalue_line("markers", "backends(*names): the backends that a test applies to")
    config.addinivalue_line("markers", "on_ranks: given to each test that takes `comm`")
    config.addinivalue_line("markers", "real_gpu(reason): the simulated GPU cannot run a test")
    # Last, so that the simulator's sitecustomize is still the one that is found.
    paths = os.environ.get("PYTHONPATH"), str(QUICK_START)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if simulator.ACTIVE:  # a log of its own, in case there are several pytests
        os.environ[simulator.FAULTS_VARIABLE] += f"-{os.getpid()}"
        open(os.environ[simulator.FAULTS_VARIABLE], "w").close()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # what it makes lives until the end
    try:
        return (yield)
    finally:
        frozen.freeze_all()
        gc.enable()


def pytest_runtest_setup():
    frozen.freeze_new_imports()


def pytest_itemcollected(item):
    if "comm" in item.fixturenames:
        item.add_marker("on_ranks")
    if simulator.ACTIVE and (marker := item.get_closest_marker("real_gpu")):
        item.add_marker(pytest.mark.skip(reason=f"on the simulated GPU, {marker.args[0]}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fails a test during which the simulated GPU reported a fault, in any process."""
    try:
        return (yield)
    finally:
        if simulator.ACTIVE and (faults := simulator.take_faults()):
            pytest.fail("\n".join(faults), pytrace=False)


def pytest_generate_tests(metafunc):
    if "comm" not in metafunc.fixturenames:
        return
    backends = metafunc.config.getoption("backends").split(",")
    most = metafunc.config.getoption("max_ranks")
    if marker := metafunc.definition.get_closest_marker("backends"):
        wanted = {
            "cuda" if name == "simulated" and simulator.ACTIVE else name for name in marker.args
        }
        backends = [backend for backend in backends if backend in wanted]
        if "simulated" in marker.args and simulator.ACTIVE:
            most = min(most, torch.cuda.device_count())
    marker = metafunc.definition.get_closest_marker("ranks")
    counts = [count for count in (marker.args if marker else (2,)) if count <= most]
    if not marker and not counts:
        counts = [most]
    counts = [count for count in counts if count >= metafunc.config.getoption("min_ranks")]

    jobs = [(backend, count) for backend in backends for count in counts]
    if "place" not in metafunc.fixturenames:
        metafunc.parametrize("comm", jobs, ids=[f"{backend}-{count}" for backend, count in jobs])
        return
    cases = [
        pytest.param(job, Place(kind, location), id=f"{job[0]}-{job[1]}-{kind}-on-{location}")
        for job in jobs
        for kind in MEMORY_TYPES
        for location in (("cpu",) if job[0] == "cpu" else ("cpu", "cuda"))
        if kind != "hierarchy"
        or (job[1] == max(counts) and (job[0], location) != ("emulated", "cpu"))
    ]
    metafunc.parametrize(("comm", "place"), cases)


def pytest_collection_modifyitems(config, items):
    """Drops tests that have no job to run on, which would bury the other reasons to skip."""
    no_gpu = "cuda" in config.getoption("backends").split(",") and why_unavailable("cuda")

    def has_job(item):
        job = item.callspec.params.get("comm") if "comm" in item.fixturenames else ("cpu",)
        return isinstance(job, tuple) and not (no_gpu and job[0] == "cuda")

    config.hook.pytest_deselected(items=[item for item in items if not has_job(item)])
    items[:] = filter(has_job, items)


def pytest_report_header(config):
    for backend in config.getoption("backends").split(","):
        if reason := why_unavailable(backend):
            yield f"the {backend} backend is not tested: {reason}"


@pytest.fixture(scope="session", autouse=True)
def pool(request):
    with RankPool() as ranks:
        yield ranks


@pytest.fixture
def forked_ranks(monkeypatch):
    """`launch` and the commands start forks, for a test that is not about how ranks start."""
    for module in ("launching.launch", "apps.cli.ranks"):
        monkeypatch.setattr(f"wholestore.{module}.Ranks", ForkedRanks)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    # By value, so that the ranks run the assertions as pytest rewrote them.
    cloudpickle.register_pickle_by_value(sys.modules[pyfuncitem.module.__name__])
    if "comm" not in arguments:
        return None
    backend, count = arguments.pop("comm")
    if reason := why_unavailable(backend):
        pytest.fail(reason)
    pyfuncitem.funcargs["pool"].run(pyfuncitem.obj, backend, count, **arguments)
    return True
