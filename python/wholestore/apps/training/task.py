"""What a model is trained to predict: a loader for each split, the loss, and the scores."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.training.activity import choose_windows
from wholestore.apps.training.design import Design, outline
from wholestore.apps.training.network import ModelInputs, Network, times_before
from wholestore.apps.training.objectives import OBJECTIVES
from wholestore.apps.training.scaling import evenly_spaced, measure_columns
from wholestore.apps.training.scores import Scores
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.graph.graph import topology_of
from wholestore.table.front.create import rows_per_chunk

TRAINING, VALIDATION, TESTING = range(3)
_MOST_LABELS = 2**24  # from which an objective takes its numbers


class Task:
    """The loaders fetch no rows, so that each phase can be timed."""

    network: Network
    loaders: Sequence[ws.NodeLoader | ws.LinkLoader]  # for each use
    x: ws.Embedding  # the rows of the seeds' type
    preferred: tuple[str, ...]  # the first of these scores that is defined tells the best epoch
    baseline: str
    ranked: str | None = None  # which links the test ranks, and against what

    def fetch(self, batch: ws.Batch) -> tuple[ModelInputs, torch.Tensor]:
        """Collective. The model's inputs, and the right answers."""
        raise NotImplementedError

    def loss(self, model: Any, inputs: ModelInputs, labels: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def judge(self, model: Any, use: int, scores: Scores) -> Iterator[None]:
        """Collective. It pauses before each batch, where all ranks may give it up."""
        raise NotImplementedError

    def judge_baseline(self, use: int, scores: Scores) -> None:
        """Collective."""
        raise NotImplementedError


class NodeTask(Task):
    def __init__(
        self, comm: ws.Communicator, settings: Settings, data: TaskData, design: Design | None
    ) -> None:
        """Collective. `design` is that of a run that goes on."""
        assert data.labels is not None
        self._comm, self._kind = comm, data.target
        self._y, self._splits, kind, outputs = data.labels
        times = [times_before(data.graph, self._kind, ids) for ids in self._splits]
        if design is None:
            nodes = self._splits[TRAINING]
            labels = self._labels(evenly_spaced(nodes, _MOST_LABELS // self._y.shape[1:].numel()))
            numbers = vars(OBJECTIVES[kind].fit(labels.cpu(), outputs))
            design = measure(comm, settings, data, nodes, times[TRAINING])
            design = replace(design, kind=kind, **numbers)
        self.network = network = start_network(comm, settings, design, data)
        self._objective, self.x = design.objective, network.rows[self._kind]
        self.preferred, self.baseline = self._objective.preferred, self._objective.baseline
        self.loaders = [
            ws.NodeLoader(
                network.sampler, network.typed(self._kind, ids), seed_time=its, **settings.loading
            )
            for ids, its in zip(self._splits, times, strict=True)
        ]

    def fetch(self, batch: ws.Batch) -> tuple[ModelInputs, torch.Tensor]:
        nodes = batch.n_id if self._kind is None else batch.n_id[self._kind]
        labels = self._labels(nodes[: batch.batch_size])
        return self.network.inputs_of_seeds(batch, self._kind), labels

    def loss(self, model: Any, inputs: ModelInputs, labels: torch.Tensor) -> torch.Tensor:
        return self._objective.loss(model(*inputs), labels)

    def judge(self, model: Any, use: int, scores: Scores) -> Iterator[None]:
        for batch in self.loaders[use]:
            yield
            inputs, labels = self.fetch(batch)
            self._objective.judge(model(*inputs), labels, scores)

    def judge_baseline(self, use: int, scores: Scores) -> None:
        comm, split = self._comm, self._splits[use]
        guess = torch.zeros(len(self._objective.typical), device=comm.device)
        step = rows_per_chunk(32 * len(guess)) * comm.size
        for start in range(0, len(split), step):
            labels = self._labels(split[start : start + step][comm.rank :: comm.size])
            self._objective.judge(guess.expand(len(labels), -1), labels, scores)

    def _labels(self, nodes: Any) -> torch.Tensor:
        return self._y.gather(nodes).view(len(nodes), self._y.shape[1:].numel())


def measure(
    comm: ws.Communicator,
    settings: Settings,
    data: TaskData,
    nodes: np.ndarray,
    times: torch.Tensor | None,
) -> Design:
    """Collective. From the nodes and the times of training alone.

    `convert` has scaled the features of a typed graph.
    """
    design, topology = outline(settings, data), topology_of(data.graph)
    if None in data.features:
        return replace(design, columns=measure_columns(comm, data.features[None], nodes))
    if topology.typed and times is not None:
        return replace(design, windows=choose_windows(topology, int(times.max())))
    return design


def start_network(
    comm: ws.Communicator, settings: Settings, design: Design, data: TaskData
) -> Network:
    """Collective. With new rows for the nodes that have no features."""
    learned = {}
    for place, (kind, count) in enumerate(data.counts.items()):
        if kind in design.learned:
            sizes = count, settings.hidden
            start: Any = {"random_init": not design.shrinks_rows, "seed": settings.seed + place}
            learned[kind] = ws.create_embedding(
                comm, dtype=torch.float32, sizes=sizes, **settings.memory, **start
            )
    return Network(comm, settings, design, data, learned)
