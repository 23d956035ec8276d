"""A graph's tables as the core reads them: whole, or this rank's shards."""

from wholestore.bindings.sampling import Relation
from wholestore.graph.csc import EDGE_TABLES, Csc


class EdgeTables:
    """Those of one edge type. It keeps no view, so that a closed graph raises and is freed."""

    def __init__(self, csc: Csc, window: int | None = None) -> None:
        self._window = window or 0
        names = [name for name in ("offsets", *EDGE_TABLES) if getattr(csc, name) is not None]
        self._tables = {name: csc.stored(name) for name in names}
        self.offsets = self._tables["offsets"]
        times = self._tables.get("times", self._tables["edge_ids"])
        self._with_times_as_ids = {**self._tables, "edge_ids": times}

    def whole(self, times_as_ids: bool = False) -> Relation:
        """With `times_as_ids`, a draw gives each edge's time, if it has one, in place of its id."""
        tables = self._with_times_as_ids if times_as_ids else self._tables
        views = {name: table.shards.mapped.view for name, table in tables.items()}
        return Relation(**views, first_node=0, first_edge=0, window=self._window)

    def own(self, times_as_ids: bool = False) -> Relation:
        tables = self._with_times_as_ids if times_as_ids else self._tables
        views = {name: table.shards.own.view for name, table in tables.items()}
        first_node, first_edge = self.offsets.row_range[0], self._tables["sources"].row_range[0]
        return Relation(**views, first_node=first_node, first_edge=first_edge, window=self._window)
