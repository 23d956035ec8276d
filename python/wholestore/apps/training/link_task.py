"""Predicting links: their loaders, their loss, and their scores beside popularity's."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

import wholestore as ws
from wholestore.apps.training.design import Design
from wholestore.apps.training.link_split import split_links
from wholestore.apps.training.network import ModelInputs
from wholestore.apps.training.ranking import Ranking
from wholestore.apps.training.scores import Scores
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task import (
    TESTING,
    TRAINING,
    VALIDATION,
    Task,
    measure,
    start_network,
)
from wholestore.apps.training.task_data import TaskData
from wholestore.table.front.whole_tensor import read_local

_RIVALS = 1024  # of a batch's random targets, against which each of its links is ranked


class LinkTask(Task):
    def __init__(
        self, comm: ws.Communicator, settings: Settings, data: TaskData, design: Design | None
    ) -> None:
        """Collective. `design` is that of a run that goes on."""
        graph, kind, parts = split_links(comm, settings, data)
        data, times = data._replace(graph=graph), parts[TRAINING].times
        self._comm, self._parts, self._kind = comm, parts, kind
        self._ends = source, target = (None, None) if kind is None else (kind[0], kind[2])
        if design is None:
            design = measure(comm, settings, data, np.arange(data.counts[source]), times)
            design = replace(design, ends=list(kind[::2] if kind else ()))
        self.network = network = start_network(comm, settings, design, data)
        self.x = network.rows[source]
        self.preferred = ("auc",) if kind is None else ("mrr", "auc")
        self.baseline = "popularity" if times is None else "recent popularity"
        self.loaders = [
            ws.LinkLoader(
                network.sampler,
                network.typed(kind, part.edges),
                exclude="auto" if use == TRAINING and times is None else None,
                seed_time=None if part.times is None else part.times - 1,
                shuffle=times is None,  # so that a batch's rivals are of its own time
                **settings.loading,
            )
            for use, part in enumerate(parts)
        ]
        self._rankings = {}
        for use in (VALIDATION, TESTING):
            others = parts[:use] + (parts[use + 1 :] if times is None else [])
            links = parts[use].own, [part.own for part in others]
            self._rankings[use] = Ranking(comm, *links, data.counts[target], source == target)
        self.ranked = self._rankings[TESTING].description

    def fetch(self, batch: ws.Batch) -> tuple[ModelInputs, torch.Tensor]:
        places = list(zip(self._ends, batch.edge_label_index, strict=True))
        return self.network.inputs(batch, places), batch.edge_label

    def loss(self, model: Any, inputs: ModelInputs, labels: torch.Tensor) -> torch.Tensor:
        """The first half of the pairs are links, and the second their sources and random nodes."""
        (sources, targets), links = model.ends(*inputs), len(labels) // 2
        pairs = model.score(sources, targets)
        loss = functional.binary_cross_entropy_with_logits(pairs, labels)
        if not self.network.design.ends:
            return loss
        # One random rival teaches little about the order of the best few.
        rivals = sources[:links] @ targets[links:][:_RIVALS].T + model.bias
        return loss - torch.cat([pairs[:links, None], rivals], 1).log_softmax(1)[:, 0].mean()

    def judge(self, model: Any, use: int, scores: Scores) -> Iterator[None]:
        for batch in self.loaders[use]:
            yield
            inputs, labels = self.fetch(batch)
            pairs = model(*inputs)
            scores.add("accuracy", ((pairs > 0) == labels).sum(), len(labels))
            scores.add_binary(pairs, labels)
        ranking, times = self._rankings[use], self._parts[use].times
        time = None if times is None else int(times[0]) - 1  # as `predict` knows only the past
        sources = yield from self._outputs(model, self._ends[0], ranking.sources, time)
        candidates = yield from self._outputs(model, self._ends[1], ranking.candidates, time)
        ranking.judge(lambda some: sources[some] @ candidates.T, scores)

    def judge_baseline(self, use: int, scores: Scores) -> None:
        own = self._popularity(use).to(self._comm.device)
        popularity = ws.from_local(self._comm, own, **self.network.settings.memory)
        linked = popularity.gather(self._parts[use].own[:, 1])
        for counts, label in ((own, 0), (linked, 1)):
            scores.add_binary(counts.log1p(), torch.full_like(counts, label))
        scores.add("accuracy", 1, 2)  # it gives an order, but no yes or no
        ranking = self._rankings[use]
        row = popularity.gather(ranking.candidates)
        ranking.judge(lambda some: row.repeat(len(ranking.sources[some]), 1), scores)

    def _popularity(self, use: int) -> torch.Tensor:
        """The number of sources of each of this rank's targets.

        With times, it counts for as long before `use` as that lasts, and at least the last edge.
        """
        topology, times = self.network.topology, self._parts[use].times
        csc = topology.edges[topology.edge_type(self._kind)].csc
        degrees = csc.local_degrees()
        targets, sources = torch.repeat_interleave(degrees), read_local(csc.sources).cpu()
        span = self.network.data.counts[self._ends[0]]
        pairs = targets * span + sources
        if times is not None and csc.times is not None:
            start, own = int(times[0]), read_local(csc.times).cpu()
            since = min(2 * start - int(times[-1]), int(self._parts[use - 1].times[-1]))  # type: ignore[index]
            pairs = pairs[(own >= since) & (own < start)]
        return (pairs.unique() // span).bincount(minlength=len(degrees)).float()  # type: ignore[no-any-return]

    def _outputs(
        self, model: Any, kind: Any, nodes: torch.Tensor, time: int | None
    ) -> Generator[None, None, torch.Tensor]:
        """Collective. Every rank gets those of all these nodes."""
        comm, network = self._comm, self.network
        rows = torch.zeros(len(nodes), network.settings.hidden, device=comm.device)
        for batch in network.batches(kind, nodes, time):
            yield
            rows[batch.input_id] = model.ends(*network.inputs_of_seeds(batch, kind))
        dist.all_reduce(rows, group=comm.group)
        return rows
