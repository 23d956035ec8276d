"""Models with tables under FSDP2, beside their twins in plain torch."""

import pytest
import torch
from torch import nn

import wholestore as ws
from support.twins import batch, new_model
from support.values import random_ids

pytestmark = pytest.mark.backends("cpu")


def shard(comm, module, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=init_device_mesh("cpu", (comm.size,)), **options)


def test_our_checkpoint_holds_a_keyed_table_and_the_sharded_rest(comm, tmp_path):
    keys = random_ids(40, 48, 0) * -(2**57)

    def objects(seed, sharded=True):
        model = new_model(comm, False, seed)
        model[0] = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, [8]))
        model = shard(comm, model) if sharded else model
        dense = torch.optim.Adam(nn.Sequential(*list(model)[1:]).parameters(), 0.05)
        return {"model": model, "opt": ws.optim.Combined(dense, ws.optim.Adam(model, 0.05))}

    def train(model, opt, steps):
        for step in steps:
            model(keys[batch(comm, step)]).square().mean().backward()
            opt.step()
            opt.zero_grad()
        return model.eval()(keys).detach(), model.train()

    first, resumed, plain = objects(0), objects(1), objects(2, sharded=False)
    halfway, _ = train(**first, steps=range(2))
    ws.save(tmp_path, first)
    unbroken, _ = train(**first, steps=range(2, 4))
    ws.load(tmp_path, resumed)
    torch.testing.assert_close(train(**resumed, steps=range(2, 4))[0], unbroken, atol=0, rtol=0)
    ws.load(tmp_path, plain)
    torch.testing.assert_close(train(**plain, steps=())[0], halfway)
    assert not torch.allclose(halfway, unbroken)
    with pytest.raises(ws.InvalidTypeError, match="FSDP's model or optimizer itself"):
        ws.save(tmp_path, {"state": first["model"].state_dict()})
