"""Tables and graphs too large for one GPU, held across the ranks of a PyTorch job."""

from wholestore import optim
from wholestore.comm.communicator import Communicator, finalize, init
from wholestore.comm.saver import PendingSave
from wholestore.comm.stop_request import StopRequest
from wholestore.device.select import use_rmm_pool
from wholestore.errors import (
    BackendError,
    ClosedError,
    CommunicationError,
    DeadlineError,
    FileError,
    InvalidIdError,
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    OutOfMemoryError,
    WholeStoreError,
)
from wholestore.exchange.meter import TableStats
from wholestore.graph.graph import Graph
from wholestore.graph.hetero import HeteroGraph
from wholestore.launching.launch import Cluster, launch
from wholestore.loading.cores import pin_cores
from wholestore.loading.layerwise import infer_layerwise
from wholestore.loading.link_loader import LinkLoader
from wholestore.loading.negatives import Negatives
from wholestore.loading.node_loader import NodeLoader
from wholestore.nn.collection import EmbeddingCollection
from wholestore.nn.create import create_embedding
from wholestore.nn.embedding import Embedding
from wholestore.nn.embedding_bag import EmbeddingBag
from wholestore.nn.existing_model import shard_embeddings
from wholestore.persist.changes import Changes, changes
from wholestore.persist.export.full_state_dict import full_state_dict
from wholestore.persist.export.unshard import unshard
from wholestore.persist.from_files import from_files
from wholestore.persist.load import load, open
from wholestore.persist.save import save
from wholestore.sampling.batch import Batch
from wholestore.sampling.blocks import Block
from wholestore.sampling.sampler import NeighborSampler, OneHop, ShadowSampler
from wholestore.sharing.attach import attach
from wholestore.table.front.cache_policy import CachePolicy
from wholestore.table.front.create import create_tensor, from_local, from_tensor
from wholestore.table.front.keyed_tensor import (
    KeyedTensor,
    KeyStats,
    create_keyed_tensor,
    hash_keys,
)
from wholestore.table.front.table_view import TableView, get_include
from wholestore.table.front.whole_tensor import PendingGather, WholeTensor
from wholestore.table.shards.paged.disk import Disk

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "Batch",
    "Block",
    "CachePolicy",
    "Changes",
    "ClosedError",
    "Cluster",
    "CommunicationError",
    "Communicator",
    "DeadlineError",
    "Disk",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "FileError",
    "Graph",
    "HeteroGraph",
    "InvalidIdError",
    "InvalidTypeError",
    "InvalidValueError",
    "KeyStats",
    "KeyedTensor",
    "LinkLoader",
    "MismatchError",
    "Negatives",
    "NeighborSampler",
    "NodeLoader",
    "OneHop",
    "OutOfMemoryError",
    "PendingGather",
    "PendingSave",
    "ShadowSampler",
    "StopRequest",
    "TableStats",
    "TableView",
    "WholeStoreError",
    "WholeTensor",
    "attach",
    "changes",
    "create_embedding",
    "create_keyed_tensor",
    "create_tensor",
    "finalize",
    "from_files",
    "from_local",
    "from_tensor",
    "full_state_dict",
    "get_include",
    "hash_keys",
    "infer_layerwise",
    "init",
    "launch",
    "load",
    "open",
    "optim",
    "pin_cores",
    "save",
    "shard_embeddings",
    "unshard",
    "use_rmm_pool",
]
