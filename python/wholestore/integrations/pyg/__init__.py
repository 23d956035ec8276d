"""Tables and graphs behind PyG's remote-backend interfaces, and its loaders over them."""

from wholestore.integrations.pyg.data import from_data
from wholestore.integrations.pyg.feature_store import EDGES, FeatureStore
from wholestore.integrations.pyg.graph_store import GraphStore
from wholestore.integrations.pyg.inference import teach_inference
from wholestore.integrations.pyg.loaders import LinkNeighborLoader, NeighborLoader
from wholestore.integrations.pyg.sampler import NeighborSampler

__all__ = [
    "EDGES",
    "FeatureStore",
    "GraphStore",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NeighborSampler",
    "from_data",
]

teach_inference()
