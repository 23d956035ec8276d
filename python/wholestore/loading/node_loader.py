"""Batches for node-level tasks."""

from typing import Any

import torch

from wholestore.device.select import cpu_runtime
from wholestore.errors import InvalidValueError
from wholestore.graph.csc import check_nodes
from wholestore.graph.edge_list import check_vector
from wholestore.loading.balance import Balance
from wholestore.loading.features import Features
from wholestore.loading.loader import BatchInputs, InputColumn, Loader, LoaderOptions
from wholestore.sampling.arguments import by_type, check_seed_times, own_times
from wholestore.sampling.batch_maker import Seeds
from wholestore.sampling.engine import Engine
from wholestore.sampling.sampler import Sampler
from wholestore.table.front.arguments import ArrayLike, check_ids


class NodeLoader(Loader):
    """Splits seed nodes into batches across the ranks, and samples and gathers for each.

    Collective to make, and to iterate if the graph or a feature is. Each iteration is the next
    epoch, in which each seed comes once. Every rank takes the same number of steps, so a rank's
    last batch may be empty. A batch's `input_id` gives each seed's position in `seeds`, and a mean
    loss times its `loss_weight` makes DDP's gradient that of the global batch.

    Args:
        sampler: A `NeighborSampler` or a `ShadowSampler`.
        seeds: The same ids on every rank. On a typed graph, `(node_type, ids)`.
        seed_time: For a temporal sampler, a time for each seed. By default their node times.
        batch_size: Seeds for each rank.
        global_batch_size: Seeds for all ranks together, in place of `batch_size`.
        shuffle: Whether each epoch has an order of its own.
        seed: Of the order and the samples. By default it is drawn from rank 0's torch generator
            when the loader is made, so it follows `torch.manual_seed`.
        drop_last: Leaves out a short last global batch.
        prefetch: How many batches are loaded ahead, with the rows of their tables. Embeddings,
            and tables that may have changed meanwhile, are read when the batch is handed out.
        balance: Splits each global batch evenly ("none"), by a list of shares, or by the ranks'
            measured speeds ("dynamic", "dynamic_hard"). The parts then make up one sample of the
            whole.
        features: Tables or embeddings by name, whose rows for the batch's nodes become its fields.
            On a typed graph, such a dict for each type.
        seed_features: Likewise, for its seeds.
        edge_features: Likewise, for its edges. The sampler needs `edge_ids=True`.

    Raises:
        InvalidIdError: A seed is no node.
        InvalidValueError: A feature has too few rows, or the name of another field.
        MismatchError: The ranks passed different seeds or options.

    Example:
        >>> graph = ws.Graph.from_edges(comm, [1, 2, 3], [0, 0, 1])
        >>> x = ws.from_tensor(comm, torch.randn(4, 8))
        >>> loader = ws.NodeLoader(ws.NeighborSampler(graph, [10]), [0, 1], features={"x": x})
        >>> [batch.x.shape[1] for batch in loader]
        [8]
    """

    def __init__(
        self,
        sampler: Sampler,
        seeds: ArrayLike,
        *,
        seed_time: ArrayLike = None,
        batch_size: int = 1024,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        prefetch: int = 2,
        balance: Balance = None,
        features: Features | None = None,
        seed_features: Features | None = None,
        edge_features: Features | None = None,
    ) -> None:
        def check_inputs() -> tuple[dict[str, InputColumn], str]:
            topology, plan = self._maker.topology, self._maker.plan
            if len(typed := by_type(topology, seeds)) != 1:
                raise InvalidValueError(f"a loader takes seeds of one type, not of {len(typed)}")
            ((self._node_type, given),) = typed.items()
            ids = cpu_runtime().upload(check_ids(given, "seeds"))
            check_vector("seeds", ids.shape)
            check_nodes("seeds", ids, topology.nodes[self._node_type].size)
            columns: dict[str, InputColumn] = {"seeds": ids}
            if seed_time is not None:
                columns["seed_time"] = check_seed_times(plan, seed_time, len(ids)).cpu()
            elif plan.temporal:
                own_times(topology, self._node_type)
            return columns, f", type {self._node_type}"

        order = batch_size, global_batch_size, shuffle, seed, drop_last, prefetch, balance
        options = LoaderOptions(*order, features, seed_features, edge_features)
        super().__init__("NodeLoader", sampler, options, check_inputs)

    def _read_graph(self) -> None:
        if self._maker.plan.temporal and "seed_time" not in self._columns:
            times = own_times(self._maker.topology, self._node_type)
            self._columns["seed_time"] = times.gather(self._columns["seeds"]).cpu()

    def _seeds(self, engine: Engine, part: BatchInputs) -> tuple[dict[int, Seeds], dict[str, Any]]:
        seeds = Seeds(part.rows["seeds"], part.rows.get("seed_time"))
        fields = {} if seeds.times is None else {"seed_time": seeds.times.long()}
        return {self._node_type: seeds}, fields

    def _ends(
        self, engine: Engine, part: BatchInputs
    ) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        ids = part.rows["seeds"].long()
        return [(self._node_type, ids, torch.arange(len(ids), device=ids.device))]
