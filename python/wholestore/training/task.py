"""A task's data in the store, and a loader for each split."""

import numpy as np
import torch

from wholestore.comm.communicator import Communicator, job_of
from wholestore.embedding.create import create_embedding
from wholestore.embedding.module import Embedding
from wholestore.errors import InvalidValueError
from wholestore.graph.batch import Batch
from wholestore.graph.graph import Graph
from wholestore.graph.sampler import NeighborSampler
from wholestore.io.from_files import from_files
from wholestore.loading.node_loader import NodeLoader
from wholestore.tensor.create import from_tensor, rows_per_chunk
from wholestore.training.dataset import Dataset, planted_communities, read_dataset
from wholestore.training.settings import Settings

EMBEDDING_WIDTH = 64


class Task:
    def __init__(self, comm: Communicator, settings: Settings) -> None:
        with job_of(comm, "train").agree("reading the data"):
            if settings.data is None:
                data = planted_communities(settings.seed)
            else:
                data = read_dataset(settings.data, with_features=not settings.train_embedding)
        kind, location = settings.memory_type, settings.memory_location
        nodes, (sources, targets) = len(data.y), data.edge_index
        self.x = _node_inputs(comm, settings, data)
        self.y, self.degree = (
            from_tensor(comm, array, memory_type=kind, memory_location=location)
            for array in (data.y, np.bincount(targets, minlength=nodes).astype(np.float32))
        )
        self.classes = int(data.y.max()) + 1
        self.graph = Graph.from_edges(
            comm, sources, targets, num_nodes=nodes, memory_type=kind, memory_location=location
        )
        sampler = NeighborSampler(self.graph, settings.fanouts, seed=settings.seed)
        self.train, self.validation, self.test = (
            NodeLoader(sampler, seeds, batch_size=settings.batch_size, seed=settings.seed)
            for seeds in (data.train_idx, data.val_idx, data.test_idx)
        )

    def fetch(self, batch: Batch) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        """The model's inputs and the seeds' labels. Fetched here, so that it can be timed."""
        inputs = self.x(batch.n_id), batch.edge_index, self.degree[batch.n_id]
        return inputs, self.y[batch.n_id[: batch.batch_size]]


def _node_inputs(comm: Communicator, settings: Settings, data: Dataset) -> Embedding:
    """Rows to learn, or the features as a frozen embedding."""
    kind, location, dtype = settings.memory_type, settings.memory_location, torch.float32
    if settings.train_embedding:
        sizes = len(data.y), EMBEDDING_WIDTH
        return create_embedding(comm, kind, location, dtype, sizes, seed=settings.seed)
    if settings.data is None:
        x = from_tensor(comm, data.x, memory_type=kind, memory_location=location)
    else:
        x = from_files(
            comm, settings.data, key="x", memory_type=kind, memory_location=location, dtype=dtype
        )
    with job_of(comm, "train").agree("reading the data"):
        local = x.local()
        step = rows_per_chunk(local[:1].nbytes)
        for first in range(0, len(local), step):
            if len(bad := local[first : first + step].isfinite().all(1).logical_not().nonzero()):
                row = x.row_range[0] + first + int(bad[0])
                raise InvalidValueError(f"{settings.data}: x is not finite in row {row}")
    return Embedding(x).requires_grad_(False)
