"""Tables and graphs behind PyG's remote-backend interfaces."""

from wholestore.integrations.pyg.data import NeighborLoader, from_data
from wholestore.integrations.pyg.feature_store import EDGES, FeatureStore
from wholestore.integrations.pyg.graph_store import GraphStore
from wholestore.integrations.pyg.sampler import NeighborSampler

__all__ = ["EDGES", "FeatureStore", "GraphStore", "NeighborLoader", "NeighborSampler", "from_data"]
