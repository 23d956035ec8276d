"""Keeping a run's best model and, in its folder, what it needs to go on.

`best` is saved before `latest`. A run that is killed between the two repeats those steps.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.apps.conversion.folder import keep_conversion, names_in
from wholestore.apps.migration import runs as old_runs
from wholestore.apps.training.design import Design
from wholestore.apps.training.network import Network
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.comm.communicator import job_of
from wholestore.formats.source import naming
from wholestore.table.front.create import rows_per_chunk

BEST, LATEST = "best", "latest"


@dataclass
class RunProgress:
    losses: list[float] = field(default_factory=list)  # of each finished epoch
    scores: list[float] = field(default_factory=list)  # of validation
    seconds: dict[str, float] = field(default_factory=dict)  # rank 0's sums, by phase
    seeds: list[int] = field(default_factory=list)  # that each rank took in the last epoch
    running: list[tuple[int, float]] = field(default_factory=list)  # see Trainer._share_sums
    best_epoch: int = 0
    best: dict[str, float] = field(default_factory=dict)  # its scores


def describe(network: Network) -> dict[str, Any]:
    """What a saved model says of its settings and its data."""
    settings = network.settings
    return {
        "settings": settings.of_the_model,
        "data": None if settings.data is None else str(settings.data.resolve()),
        "attach": settings.attach,
        "batch_size": settings.batch_size,
        "quantize": settings.quantize,
        "design": asdict(network.design),
        "fingerprint": network.data.fingerprint,
    }


def open_folder(comm: ws.Communicator, path: Path) -> list[dict[str, Any]]:
    """Collective. Makes it, or gives what its checkpoints say of their run, the latest last."""
    with job_of(comm, "train").vote("train"), naming(path):
        if names_in(path):
            raise ws.InvalidValueError("it holds a checkpoint that is no run; choose another")
        path.mkdir(parents=True, exist_ok=True)
    saved = _saved_values(comm, path)
    for name in (name for name, values in saved.items() if "run" not in values):
        raise ws.InvalidValueError(
            f"{path / name} is no checkpoint of train; choose another --output"
        )
    return [values["run"] for values in saved.values()]


def saved_design(
    comm: ws.Communicator,
    path: Path,
    saved: list[dict[str, Any]],
    settings: Settings,
    data: TaskData,
) -> Design | None:
    """Collective. That of the run that is to go on, if `open_folder` has found one."""
    for about in saved:
        _check_same_settings(path, about, settings)
        if not old_runs.is_old(about):
            _check_same_data(path, about, data)
    if saved and not old_runs.is_old(saved[-1]):
        return Design(**saved[-1]["design"])
    if saved:
        with job_of(comm, "train").vote("train"):
            _check_old_data(path, saved[-1], settings, data)
    kept = data.conversion.without_features() if settings.train_embedding else data.conversion
    keep_conversion(comm, kept, path)
    return old_runs.design_of(saved[-1], settings, data) if saved else None


def _saved_values(comm: ws.Communicator, path: Path) -> dict[str, dict[str, Any]]:
    with job_of(comm, "train").vote("train") as vote, naming(path):
        held = vote.share([name for name in (BEST, LATEST) if names_in(path / name)])
    return {name: ws.load(path / name, comm=comm) for name in held.value[0]}


def _check_same_settings(path: Path, about: dict[str, Any], settings: Settings) -> None:
    for name, value in settings.of_the_model.items():
        if (saved := about["settings"].get(name)) != value:
            raise ws.InvalidValueError(
                f"{path} holds a run whose --{name.replace('_', '-')} is {saved}, not {value}; "
                "pass that, or another --output"
            )


def _check_same_data(path: Path, about: dict[str, Any], data: TaskData) -> None:
    old, new = about["fingerprint"], data.fingerprint
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        how = f" as it was then, and this differs in {', '.join(changed)}"
        raise other_data(path, about, how if old.keys() == new.keys() else "")


def _check_old_data(path: Path, about: dict[str, Any], settings: Settings, data: TaskData) -> None:
    if old_runs.is_elsewhere(about, settings):
        raise other_data(path, about, "")
    if cause := old_runs.why_other_data(about, settings, data):
        raise other_data(path, about, f" as it was then: {cause}")


def other_data(path: Path, about: dict[str, Any], how: str) -> ws.InvalidValueError:
    source = about["data"] or about["attach"] or "the generated graph"
    return ws.InvalidValueError(f"{path} holds a run on {source}{how}; choose another --output")


class Unsaved:
    """Without a folder, each rank keeps its best learned rows in a temporary file."""

    def __init__(self, comm: ws.Communicator, network: Network, model: torch.nn.Module) -> None:
        self._job, self._model, self._learned = job_of(comm, "train"), model, network.learned
        self._dense: dict[str, torch.Tensor] = {}
        self._file = tempfile.TemporaryFile() if self._learned else None  # noqa: SIM115

    def resume(self) -> RunProgress:
        return RunProgress()

    def keep_latest(self, progress: RunProgress) -> None:
        return None

    def keep_best(self, progress: RunProgress) -> None:
        self._dense = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        with self._job.vote("keeping the best rows"), naming(tempfile.gettempdir()):
            for file, rows in self._pieces():
                file.write(rows.cpu().numpy().data)

    def restore_best(self) -> None:
        self._model.load_state_dict(self._dense)
        with self._job.publishing("restoring the best rows"):
            for file, rows in self._pieces():
                landing = torch.empty_like(rows, device="cpu")
                file.readinto(landing.numpy().data)
                rows.copy_(landing)
        if self._file is not None:
            self._file.close()

    def _pieces(self) -> Iterator[tuple[Any, torch.Tensor]]:
        if self._file is not None:
            self._file.seek(0)
        for own in (rows.table.local() for rows in self._learned.values()):
            for piece in own.split(rows_per_chunk(own[:1].nbytes)) if len(own) else ():
                yield self._file, piece


class RunFolder:
    """One that `saved_design` has checked."""

    def __init__(
        self,
        comm: ws.Communicator,
        path: Path,
        network: Network,
        model: torch.nn.Module,
        optimizers: list[torch.optim.Optimizer],
    ) -> None:
        self._comm, self._path, self._about = comm, path, describe(network)
        self._model = {"model": model, **network.learned}
        self._optimizers = {f"optimizer {i}": optimizer for i, optimizer in enumerate(optimizers)}

    def resume(self) -> RunProgress:
        """Collective."""
        comm, saved = self._comm, _saved_values(self._comm, self._path)
        if LATEST not in saved:
            return RunProgress()
        if BEST not in saved and saved[LATEST]["progress"]["losses"]:
            raise ws.InvalidValueError(f"{self._path} lacks {BEST}; remove it to start again")
        ws.load(self._path / LATEST, self._model | self._optimizers, comm=comm)
        states = saved[LATEST]["random"]
        if len(states) == comm.size and states[comm.rank][0] == comm.device.type:
            state = torch.tensor(list(bytes.fromhex(states[comm.rank][1])), dtype=torch.uint8)
            self._generator().set_state(state)
        return RunProgress(**saved[LATEST]["progress"] | saved.get(BEST, {}).get("validation", {}))

    def keep_latest(self, progress: RunProgress) -> None:
        own = self._comm.device.type, self._generator().get_state().numpy().tobytes().hex()
        states, progresses = zip(*from_all(self._comm, (own, asdict(progress))), strict=True)
        # The ranks' seconds differ.
        values = {"run": self._about, "progress": progresses[0], "random": list(states)}
        ws.save(self._path / LATEST, self._model | self._optimizers | values, comm=self._comm)

    def keep_best(self, progress: RunProgress) -> None:
        validation = {"best_epoch": progress.best_epoch, "best": progress.best}
        values = {"run": self._about, "validation": validation}
        ws.save(self._path / BEST, self._model | values, comm=self._comm)

    def restore_best(self) -> None:
        ws.load(self._path / BEST, self._model, comm=self._comm)

    def _generator(self) -> torch.Generator:
        """That of dropout."""
        device = self._comm.device
        if device.type == "cuda":
            return torch.cuda.default_generators[device.index]
        return torch.default_generator
