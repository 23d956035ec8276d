"""A torch optimizer that lists a table beside the row optimizer that owns it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws

pytestmark = [pytest.mark.ranks(1), pytest.mark.backends("cpu", "cuda")]


def new_model(comm):
    """One row, whose gradient is 1 in each `backward`."""
    embedding = ws.Embedding(ws.from_tensor(comm, torch.zeros(1, 1)))
    model = torch.nn.Sequential(embedding, torch.nn.Linear(1, 1)).to(comm.device)
    torch.nn.init.ones_(model[1].weight)
    return model


def backward(model, scale=lambda loss: loss):
    scale(model([0]).sum()).backward()


def batches_in(model):
    return -model[0].gather(0).item()


def optimizers(model):
    return torch.optim.SGD(model.parameters(), 0.0), ws.optim.SGD(model, 1.0)


def test_a_second_row_optimizer_on_the_same_gradient_is_refused(comm):
    model = new_model(comm)
    first, second = ws.optim.SGD(model, 1.0), ws.optim.SGD(model, 1.0)
    backward(model)
    first.step()
    with pytest.raises(ws.InvalidValueError, match="used up"):
        second.step()
    backward(model)
    second.step()
    assert batches_in(model) == 2


def test_torchs_optimizer_takes_over_once_the_owner_is_gone(comm):
    model = new_model(comm)
    dense, rows = torch.optim.SGD([model[0].weight], 10.0), ws.optim.SGD(model, 1.0)
    backward(model)
    dense.step()
    rows.step()
    del rows
    backward(model)
    dense.step()
    assert batches_in(model) == 11


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("zeroes", "batches"), [("model", 1), ("dense", 5)])
def test_steps_of_the_dense_optimizer_before_the_rows_first(comm, zeroes, batches, set_to_none):
    model = new_model(comm)
    dense, rows = optimizers(model)
    for _ in range(5):
        (model if zeroes == "model" else dense).zero_grad(set_to_none)
        backward(model)
        dense.step()
    rows.step()
    assert batches_in(model) == batches


def test_gradients_wait_for_the_rows_step_after_the_dense_one(comm):
    model = new_model(comm)
    dense, rows = optimizers(model)
    for step in (dense.step, lambda: dense.step(lambda: backward(model))):
        backward(model)
        step()
        dense.zero_grad()
        rows.step()
    assert batches_in(model) == 3
    backward(model)
    dense.step()
    model.zero_grad()
    rows.step()
    assert batches_in(model) == 4


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owned", [True, False])
def test_training_goes_on_after_a_dense_step_that_failed(comm, owned, set_to_none):
    model = new_model(comm)
    dense = torch.optim.SGD([model[1].bias, model[0].weight], 1.0)
    rows = ws.optim.SGD(model, 1.0) if owned else dense
    backward(model)
    dense.param_groups[0]["lr"] = None
    with pytest.raises(TypeError):
        dense.step()
    dense.param_groups[0]["lr"] = 1.0
    model.zero_grad(set_to_none)
    backward(model)
    rows.step()
    dense.zero_grad()
    assert dense.param_groups[0]["params"][1] is model[0].weight
    assert batches_in(model) == 1


def test_a_backward_that_fails_under_ddp(comm):
    model = new_model(comm)
    ddp, rows = DistributedDataParallel(model, process_group=comm.group), ws.optim.SGD(model, 1.0)
    failing = torch.ones((), requires_grad=True, device=comm.device) * 1
    failing.register_hook(lambda _: 1 / 0)
    with ddp.no_sync(), pytest.raises(ZeroDivisionError):
        (failing * ddp([0])).sum().backward()
    model.zero_grad()
    backward(ddp)
    rows.step()
    assert batches_in(model) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_row_optimizer_that_steps_past_the_scaler(comm, fused):
    model, scaler = new_model(comm), torch.amp.GradScaler(comm.device.type)
    dense, rows = torch.optim.SGD(model.parameters(), 0.0, fused=fused), ws.optim.SGD(model, 1.0)
    for factor in (1, torch.inf):
        model.zero_grad()
        backward(model, lambda loss, factor=factor: scaler.scale(loss * factor))
        scaler.step(dense)
        rows.step()
        scaler.update()
    assert batches_in(model) == 1


def test_combined_lists_a_table_once(comm):
    model = new_model(comm)
    combined = ws.optim.Combined(*optimizers(model))
    listed = [parameter for group in combined.param_groups for parameter in group["params"]]
    assert sorted(map(id, listed)) == sorted(map(id, model.parameters()))


@pytest.mark.ranks(2)
def test_nan_to_num_and_clamping_act_on_the_mean_over_the_ranks(comm):
    model = new_model(comm)
    _, rows = optimizers(model)
    backward(model, lambda loss: loss * (torch.nan if comm.rank else 1))
    model[0].weight.grad.nan_to_num_(3)
    rows.step()
    backward(model, lambda loss: loss * (100 if comm.rank else -10))
    torch.nn.utils.clip_grad_value_(model.parameters(), 1)
    rows.step()
    assert batches_in(model) == 4


@pytest.mark.parametrize("gradients", [False, True])
def test_tracing_is_refused(comm, gradients):
    model, ids = new_model(comm), torch.zeros(1, dtype=torch.int64, device=comm.device)
    for trace in (
        lambda: torch.jit.trace(model, ids),
        lambda: torch.jit.trace(lambda ids: model[0].weight[ids], ids),
        lambda: make_fx(model)(ids),
        lambda: torch.export.export(model, (ids,)),
    ):
        with torch.set_grad_enabled(gradients), pytest.raises(TypeError, match="cannot record"):
            trace()
