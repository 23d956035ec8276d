"""Models with tables under FSDP2 and torch.distributed.checkpoint, beside their plain twins."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.process import python
from support.twins import assert_twins, batch, new_model
from support.values import random_ids

pytestmark = pytest.mark.backends("cpu")


def shard(comm, module, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=init_device_mesh("cpu", (comm.size,)), **options)


@pytest.mark.parametrize(
    ("dtype", "rows", "clip"),
    [
        (None, False, nn.utils.clip_grad_norm_),
        (None, True, ws.optim.clip_grad_norm_),
        (torch.bfloat16, False, ws.optim.clip_grad_norm_),
        (torch.bfloat16, True, nn.utils.clip_grad_norm_),
    ],
)
def test_fsdp_trains_and_clips(comm, dtype, rows, clip):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)

    def run(ours):
        model = new_model(comm, ours)
        shard(comm, model[1], mp_policy=policy)
        shard(comm, model, mp_policy=policy)
        assert hasattr(model[0].weight, "memory_type") == ours
        model.load_state_dict(model.state_dict())
        groups = [{"params": model[0].parameters(), "lr": 10}, {"params": model[1:].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.5, foreach=True)
        if ours and rows:
            optimizer = ws.optim.Combined(optimizer, ws.optim.SGD(model, 10))
        for step in range(3):
            model(batch(comm, step + 5)).sum().backward()
            model.zero_grad()
            for part in range(2):
                model(batch(comm, 2 * step + part)).float().square().mean().backward()
            (clip if ours else nn.utils.clip_grad_norm_)(model.parameters(), 0.5)
            optimizer.step()
        return model

    if trained := assert_twins(run, 1e-5 if dtype is None else 5e-3):
        assert (trained["0.weight"] - new_model(comm, False)[0].weight).abs().max() > 0.05


def test_fsdp_may_be_imported_after_the_tables_are_made():
    program = """
import sys, torch, wholestore as ws
with ws.init(device="cpu") as comm:
    model = ws.shard_embeddings(comm, torch.nn.Sequential(torch.nn.Embedding(9, 4)))
    assert "torch.distributed.fsdp" not in sys.modules
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    print(model[0].weight.memory_location)
"""
    result = python("-c", program)
    assert result.stdout == "cpu\n", result.stderr


@pytest.mark.parametrize(
    ("wrap", "kind", "whole"),
    [
        ("fsdp", "AdamW", False),
        ("fsdp", "Combined", False),
        ("ddp", "Adagrad", False),
        ("ddp", "two", False),
        ("ddp", "AdamW", True),
        ("fsdp", "Combined", True),
    ],
)
def test_torchs_distributed_checkpoint_resumes(comm, tmp_path, wrap, kind, whole):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as helpers

    def optimizers_of(model, ours):
        if kind in ("AdamW", "Adagrad"):
            return [getattr(torch.optim, kind)(model.parameters(), 0.05)]
        table, *others = model.parameters()
        dense = torch.optim.Adam(model.parameters() if ours else others, 0.05)
        rows = (ws.optim.Adagrad if ours else torch.optim.Adagrad)([table], 0.3)
        return [ws.optim.Combined(dense, rows)] if ours and kind == "Combined" else [dense, rows]

    def train(ours, seed, steps):
        model = new_model(comm, ours, seed, memory_type="chunked" if whole else "distributed")
        model = shard(comm, model) if wrap == "fsdp" else DistributedDataParallel(model)
        optimizers = optimizers_of(model, ours)
        options = helpers.StateDictOptions(full_state_dict=whole, broadcast_from_rank0=whole)

        def state():
            of_model, of_optimizers = helpers.get_state_dict(model, optimizers, options=options)
            return {"model": of_model, "optimizers": of_optimizers}

        if steps[0] > 0:
            if whole:
                loaded = torch.load(tmp_path / "whole.pt")
                loaded = {name: part if comm.rank == 0 else {} for name, part in loaded.items()}
            else:
                dcp.load(loaded := state(), checkpoint_id=tmp_path)
            helpers.set_optimizer_state_dict(
                model, optimizers, loaded["optimizers"], options=options
            )
            helpers.set_model_state_dict(model, loaded["model"], options=options)
        for step in steps:
            model.zero_grad()
            model(batch(comm, step)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
        if steps[-1] < 3 and not whole:
            dcp.save(state(), checkpoint_id=tmp_path)
        elif steps[-1] < 3:
            torch.save(state(), tmp_path / ("whole.pt" if comm.rank == 0 else "other.pt"))
            comm.barrier()
        return model

    train(True, 0, range(2))
    assert_twins(lambda ours: train(ours, int(ours), range(2 * ours, 4)))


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
