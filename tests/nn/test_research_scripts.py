"""Habits of research scripts, each beside the same script on plain Parameters."""

import contextlib
import copy
import gc
import operator

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.twins import assert_twins, batch, new_model

pytestmark = [pytest.mark.ranks(1, 2), pytest.mark.backends("cpu")]


def train(comm, model, optimizer, closure=False):
    wrapped = DistributedDataParallel(model, process_group=comm.group)
    for step in range(3):

        def backward(step=step):
            wrapped(batch(comm, step)).square().mean().backward()

        backward()
        optimizer.step(backward) if closure else optimizer.step()
        if not closure:
            optimizer.zero_grad()
    return model


class Knowing(optim.Optimizer):
    """Knows its parameters by a list of its own, by their identity and by an attribute."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.sums = {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}
        self.rates, model[0].weight.decay = {id(model[0].weight): 0.5}, 0.9

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.sums[parameter].add_(parameter.grad, alpha=self.rates.get(id(parameter), 0.1))
            parameter.data = parameter.data * getattr(parameter, "decay", 1)
        for parameter, total in self.sums.items():
            parameter -= total


class Sharpness(optim.Optimizer):
    """Climbs before its closure, and zeroes inside its step."""

    def __init__(self, model):
        self.inner = optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self, closure):
        kept = {parameter: parameter.data.clone() for parameter in self.param_groups[0]["params"]}
        for parameter in kept:
            parameter.add_(parameter.grad)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for parameter, rows in kept.items():
            parameter.data = rows
        self.inner.step()
        self.zero_grad()


@pytest.mark.parametrize("kind", [Knowing, Sharpness])
def test_an_optimizer_of_the_scripts_own(comm, kind):
    def run(ours):
        return train(comm, model := new_model(comm, ours), kind(model), kind is Sharpness)

    assert_twins(run)


@pytest.mark.ranks(2)
def test_an_optimizer_that_gives_each_parameter_to_one_rank(comm):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(ours):
        model = new_model(comm, ours)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=0.5, momentum=0.9)
        return train(comm, model, optimizer)

    assert_twins(run)


class Calling(optim.Optimizer):
    def __init__(self, model, function):
        super().__init__(model.parameters(), {})
        self.function = function

    def step(self):
        self.function()


def test_a_step_may_change_rows_that_have_no_gradient(comm):
    def run(ours):
        model = new_model(comm, ours)
        Calling(model, lambda: model[0].weight.data.mul_(2)).step()
        return model

    assert_twins(run)


def test_a_steps_write_through_an_earlier_alias_is_refused(comm):
    model = new_model(comm, True)
    with pytest.raises(ws.InvalidValueError, match="from before its step"):
        Calling(model, model[0].weight.data.zero_).step()


def test_the_weight_is_its_table_again_after_a_step_that_failed(comm):
    model = new_model(comm, True)
    weight, rows = model[0].weight, model[0].weight.detach().clone()
    uses = [
        lambda: weight.gather([1]),
        lambda: weight.local(),
        lambda: weight * 2,
        lambda: model(batch(comm, 0)),
        lambda: ws.optim.SGD(model, 0.1),
        model.state_dict,
    ]
    for use in uses:
        with pytest.raises(ZeroDivisionError):
            Calling(model, lambda: (weight.data.add_(1), 1 / 0)).step()
        use()
        assert isinstance(weight, ws.WholeTensor)
        assert weight.equal(rows.add_(1))  # as a plain Parameter would be


@pytest.mark.ranks(2)
def test_a_backward_inside_a_step_is_refused(comm):
    model = new_model(comm, True)
    with pytest.raises(ws.InvalidValueError, match="in the closure"):
        Calling(model, lambda: model(batch(comm, 0)).sum().backward()).step()


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adafactor])
def test_a_steps_hooks_see_the_tables(comm, kind):
    def run(ours):
        model = new_model(comm, ours)
        optimizer = kind(model.parameters(), 0.5)

        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        def project(*_):
            for weight in (model[0].weight, optimizer.param_groups[0]["params"][0]):
                weight.data.div_(weight.data.norm().sqrt())

        for _ in range(2):
            optimizer.register_step_pre_hook(clip)
            optimizer.register_step_post_hook(project)
            train(comm, model, optimizer)
        return model

    assert_twins(run)


def test_an_average_is_swapped_in_and_out_through_data(comm):
    def run(ours):
        model = new_model(comm, ours)
        average, backups = [2 * p.data for p in model.parameters()], []
        for parameter, rows in zip(model.parameters(), average, strict=True):
            backups.append(parameter.data)
            parameter.data = rows
        assert model[0].weight.equal(2 * backups[0])
        for parameter, rows in zip(model.parameters(), backups, strict=True):
            parameter.data = rows
        return train(comm, model, optim.SGD(model.parameters(), 0.5))

    assert_twins(run)


def test_rows_are_assigned_once_however_many_ranks_do(comm):
    @torch.no_grad()
    def run(ours):
        model = copy.deepcopy(new_model(comm, ours))
        for _ in range(5):
            model[0].weight[torch.tensor([1, 30])] += 1
            model[0].weight[[2, 39]] = model[0].weight[[39, 2]]
        return model

    assert_twins(run)


@pytest.mark.ranks(2)
def test_parameters_are_broadcast_and_averaged_by_hand(comm):
    def run(ours):
        model = new_model(comm, ours, seed=comm.rank)
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
            dist.all_reduce(parameter.data, async_op=True).wait()
            parameter.data /= comm.size
        return model

    assert_twins(run)


def test_an_operator_does_not_hide_a_refusal(comm):
    model = new_model(comm, True)
    keyed = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, 4))
    keyed(torch.tensor([1])).sum().backward()
    for change in (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow):
        with pytest.raises(ws.InvalidTypeError, match="no_grad"):
            change(model[0].weight, 2)
        if comm.size > 1:
            with pytest.raises(ws.InvalidTypeError, match="through a state_dict"):
                change(model.state_dict()["0.weight"], 2)
    for use in (lambda w: w * 2, lambda w: torch.ones(1) @ w, lambda w: w.grad + 1):
        with pytest.raises(ws.InvalidTypeError, match="keyed table"):
            use(keyed.weight)


def test_admission_counts_the_steps_of_sparse_adam(comm):
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, 4, admit_after=3)
    module, counts = ws.Embedding(table), []
    optimizer = optim.SparseAdam(module.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        sum(module(torch.tensor([7])).sum() for _ in range(4)).backward()
        optimizer.step()
        counts.append(len(table))
    assert counts == [0, 0, 1]
    del optimizer
    gc.collect()
    for _ in range(3):
        module(torch.tensor([8]))
    assert len(table) == 2


@pytest.mark.parametrize("failing", [[0], [0, 1]])
def test_a_step_that_fails_at_its_end_has_moved_the_rows_as_in_torch(comm, failing):
    class Failing(optim.Adam):
        def step(self):
            super().step()
            if comm.rank in failing:
                raise ZeroDivisionError

    def run(ours):
        model = new_model(comm, ours)
        optimizer = Failing(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.arange(5)).square().sum().backward()
            with contextlib.suppress(ZeroDivisionError):
                optimizer.step()
        return model

    assert_twins(run)
