"""TorchRec's DLRM over our tables on two ranks, beside the same over its own in one process."""

import importlib.util
import sys

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support import simulator
from support.ranks import gathered
from support.values import generator, random_rows

FEATURES, ROWS, BATCH = list("abcde"), 9, 6


def import_torchrec():
    """FBGEMM's libraries do not load into the simulator's torch, and the model needs none."""
    for name in ("fbgemm_gpu", "torchrec", "torchrec.distributed") if simulator.ACTIVE else ():
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def loss_of(model, seed, device):
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

    lengths = torch.randint(4, (BATCH * len(FEATURES),), generator=generator(seed))
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    ids = torch.randint(ROWS, (int(offsets[-1]),), generator=generator(seed))
    bags = KeyedJaggedTensor(FEATURES, ids.to(device), None, lengths.to(device), offsets.to(device))
    logits = model(random_rows(BATCH, 5, seed=seed).to(device), bags).flatten()
    labels = (random_rows(BATCH, seed=seed + 9) > 0).float().to(device)
    return binary_cross_entropy_with_logits(logits, labels)


@pytest.mark.backends("cpu", "simulated")
@pytest.mark.parametrize(("memory_type", "compiled"), [("distributed", True), ("auto", False)])
def test_it_reaches_torchrecs_loss(comm, memory_type, compiled):
    import_torchrec()
    from torchrec.models.dlrm import DLRM
    from torchrec.modules import embedding_modules
    from torchrec.modules.embedding_configs import EmbeddingBagConfig

    from wholestore.integrations.torchrec import EmbeddingBagCollection

    # The first is divided among the ranks, and where they exchange, each other lies at one.
    sizes = dict.fromkeys(FEATURES, ROWS) | {"a": 5 * ROWS}
    configs = [EmbeddingBagConfig(n, 4, f"t_{f}", feature_names=[f]) for f, n in sizes.items()]
    tables = EmbeddingBagCollection(configs, device=comm.device, memory_type=memory_type)
    theirs, ours = (
        DLRM(each, 5, [8, 4], [8, 1])
        for each in (embedding_modules.EmbeddingBagCollection(configs), tables)
    )
    if memory_type == "distributed" and comm.size > 1:
        assert {len(tables.embedding_bags[f"t_{f}"].table.local()) for f in "bcde"} == {0, ROWS}
    ours.load_state_dict(theirs.state_dict())
    ours.to(comm.device)
    rows, dense = ws.optim.SGD(ours, lr=0.2), torch.optim.SGD(ours.parameters(), lr=0.2)
    optimizers = torch.optim.SGD(theirs.parameters(), lr=0.2), ws.optim.Combined(dense, rows)
    if compiled:
        ours.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    ours, found, expected = DistributedDataParallel(ours), [], []
    for step in range(15):
        seeds = [2 * (step % 3) + rank for rank in range(comm.size)]
        losses = torch.stack([loss_of(theirs, seed, "cpu") for seed in seeds])
        loss = loss_of(ours, seeds[comm.rank], comm.device)
        for each, optimizer in zip((losses.mean(), loss), optimizers, strict=True):
            optimizer.zero_grad(), each.backward(), optimizer.step()
        found.append(loss.item()), expected.append(losses[comm.rank].item())
    assert found == pytest.approx(expected, rel=1e-4)
    # What falls is the loss of all ranks together.
    assert sum(gathered(comm, sum(found[-3:]) - sum(found[:3]))) < 0
