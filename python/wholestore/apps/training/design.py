"""What training measures of its data. A run keeps it, so that other data is read alike."""

from dataclasses import dataclass, field
from typing import Any

from wholestore.apps.training.objectives import OBJECTIVES, Objective
from wholestore.apps.training.settings import Settings
from wholestore.apps.training.task_data import TaskData
from wholestore.graph.graph import topology_of


@dataclass(frozen=True)
class Design:
    """The defaults leave the data as it is."""

    widths: dict[Any, int]  # of the rows of each node type
    learned: list[Any]  # the node types whose rows are trained
    edge_types: list[Any]
    timed: bool
    weighted: bool = False
    columns: list[list[float]] = field(default_factory=list)  # centres and scales of a plain x
    windows: list[int] = field(default_factory=list)  # in which a node's edges are counted
    ends: list[str] = field(default_factory=list)  # the node types of typed links
    kind: str = "classes"  # and the objective's numbers; a model of links has none
    typical: list[float] = field(default_factory=list)
    spread: float = 1.0
    preferred: list[str] = field(default_factory=list)  # scores, in place of the task's own

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.kind](self.typical, self.spread)

    @property
    def shrinks_rows(self) -> bool:
        """Whether learned rows start as zeros, and move only as far as many labels push them.

        A model that can tell one customer from another learns their past labels by heart, in
        place of what their history says of the future.
        """
        return self.timed and bool(self.typical)

    @property
    def layout(self) -> dict[str, Any]:
        """What all data of one model has in common, by names that a message can show."""
        widths = {kind: w for kind, w in self.widths.items() if kind not in self.learned}
        return {
            "the number of features": widths.get(None, widths),
            "the types of edge": sorted(map(str, self.edge_types)),
            "having times": self.timed,
            "having weights": self.weighted,
        }


def outline(settings: Settings, data: TaskData) -> Design:
    """All but what has to be measured."""
    topology, features = topology_of(data.graph), data.features
    kinds = [nodes.name for nodes in topology.nodes]
    return Design(
        {kind: features[kind].shape[1] if kind in features else settings.hidden for kind in kinds},
        [kind for kind in kinds if kind not in features],
        [edges.name for edges in topology.edges],
        topology.timed,
        any(edges.csc.weights is not None for edges in topology.edges),
    )
