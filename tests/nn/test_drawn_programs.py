"""Seeded training programs, each run with our embedding and with nn.Embedding.

The weights must come out alike. Only a program with a tool from `REFUSED` raises instead.
"""

import contextlib
import functools
import random
import warnings
from operator import setitem

import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import wholestore as ws
from support.values import random_ids, random_rows

FULL = random_rows(12, 4)


class BackwardError(Exception):
    pass


def fail(gradient):
    raise BackwardError


class Model(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(1)
        self.head, self.embedding = torch.nn.Linear(4, 2), embedding

    def forward(self, lookups, hook, fails, penalty):
        rows = torch.ones(5, 4, device=self.head.weight.device, requires_grad=True) * 1
        if fails:
            rows.register_hook(fail)  # the last that backward reaches
        for ids in lookups:
            found = self.embedding(ids)
            if hook and found.requires_grad:
                found.register_hook(hook)
            rows = rows + found
        return self.head(rows).tanh().sum() + (penalty(self.embedding.weight) / 9 if penalty else 0)


def to_each(change):
    def tool(run):
        for parameter in run.model.parameters():
            if parameter.grad is not None:
                change(parameter)

    return tool


def assign(make):
    return to_each(lambda p: setattr(p, "grad", make(p.grad)))


def assign_data(run):
    if not getattr(run.wrapped, "gradient_as_bucket_view", False):  # whose buckets it would break
        to_each(lambda p: setattr(p.grad, "data", p.grad.data / 3))(run)


def halve_in_optimizers(run):
    groups = [group for optimizer in run.optimizers for group in optimizer.param_groups]
    for parameter in dict.fromkeys(p for group in groups for p in group["params"]):
        if parameter.grad is not None:
            parameter.grad /= 2


def with_no_grad(change):
    return lambda run: torch.no_grad()(change)(run.model.embedding.weight)


def initialize(init):
    def tool(run):
        torch.manual_seed(run.draw.randrange(100))
        init(run.model.embedding.weight)

    return tool


def keep_average(run):
    if run.average is None:
        ema = run.draw.choice([None, get_ema_multi_avg_fn(0.7)])
        run.average = AveragedModel(run.model, multi_avg_fn=ema)
    run.average.update_parameters(run.model)


def set_aside(run):
    gradients = [parameter.grad for parameter in run.model.parameters()]
    run.model.zero_grad()
    for parameter, gradient in zip(run.model.parameters(), gradients, strict=True):
        parameter.grad = gradient


ZEROINGS = [
    lambda run: run.model.zero_grad(),
    lambda run: run.model.zero_grad(set_to_none=False),
    lambda run: [optimizer.zero_grad() for optimizer in run.optimizers],
    lambda run: [optimizer.zero_grad(set_to_none=False) for optimizer in run.optimizers],
    lambda run: torch._foreach_zero_(run.gradients()),
    to_each(lambda p: p.grad.data.zero_()),
    to_each(lambda p: p.grad.fill_(0)),
    to_each(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    assign(torch.zeros_like),
    assign(lambda gradient: None),
]
SCALINGS = [
    to_each(lambda p: p.grad.div_(4096)),
    to_each(lambda p: p.grad.data.mul_(3)),
    to_each(lambda p: p.grad.detach().mul_(torch.tensor(0.7, device=p.device))),
    to_each(lambda p: p.grad.neg_()),
    assign_data,
    to_each(lambda p: p.grad.copy_(0.3 * p.grad)),
    assign(lambda gradient: gradient / 5),
    assign(torch.clone),
    lambda run: torch._foreach_mul_(run.gradients(), 0.5),
    lambda run: torch._foreach_div_(run.gradients(), [3.0] * len(run.gradients())),
    halve_in_optimizers,
    set_aside,
]
CLIPPING = [
    lambda run: run.clip(run.model.parameters(), 0.2),
    lambda run: clip_grad_norm_(run.model.parameters(), 0.2),
    lambda run: clip_grad_norm_(run.model.parameters(), 0.4, 1, foreach=True),
    lambda run: clip_grad_norm_(run.model.parameters(), 0.1, "inf"),
]
ELEMENTWISE = [
    lambda run: clip_grad_value_(run.model.parameters(), 0.1),
    lambda run: clip_grad_value_(run.model.parameters(), 0.3, foreach=True),
    to_each(lambda p: p.grad.nan_to_num_()),
    assign(lambda gradient: gradient.clamp(-0.2, 0.1)),
]
DENSE = [
    to_each(lambda p: p.grad.div_(p.grad.abs().max() + 1)),
    to_each(lambda p: p.grad.add_(0.01)),
    to_each(lambda p: p.grad.add_(p.data, alpha=0.1)),
    to_each(lambda p: p.grad.view(-1).mul_(2)),
    to_each(lambda p: torch.mul(p.grad, 2, out=p.grad)),
    to_each(lambda p: torch.distributed.all_reduce(p.grad)),
    assign(torch.tanh),
    to_each(lambda p: setattr(p, "grad", torch.ones_like(p))),
    to_each(lambda p: p.grad[1:].zero_()),
    to_each(lambda p: p.data.sub_(p.grad, alpha=0.05)),
]
PENALTIES = [
    lambda weight: weight.square().sum(),
    lambda weight: weight.norm(dim=1).mean(),
    lambda weight: (weight[1:] @ weight.T).tanh().sum(),
    lambda weight: weight[[2, -1, 2]].abs().sum() + weight[4, :2].sum(),
    lambda weight: F.linear(torch.ones(4, device=weight.device), weight).logsumexp(0),
    lambda weight: F.embedding_bag(torch.tensor([[1, 5, 5]], device=weight.device), weight).sum(),
]
WRITES = [
    initialize(torch.nn.init.xavier_uniform_),
    initialize(lambda weight: torch.nn.init.normal_(weight[2:7], std=0.5)),
    initialize(lambda weight: torch.nn.init.orthogonal_(weight.data)),
    initialize(torch.nn.init.trunc_normal_),
    with_no_grad(lambda weight: weight.mul_(0.9)),
    with_no_grad(lambda weight: weight.clamp_(-1, 1)),
    with_no_grad(lambda weight: weight[3].add_(1)),
    with_no_grad(lambda weight: weight.copy_(F.normalize(weight))),
    with_no_grad(lambda weight: weight.data[:, 1].mul_(2)),
    with_no_grad(lambda weight: setitem(weight.data, [0, 9], weight.data[[0, 9]] + 1)),
    with_no_grad(lambda weight: setattr(weight, "data", weight.data.flip(0))),
    lambda run: run.model.load_state_dict(
        {name: value / 2 for name, value in run.model.state_dict().items()}
    ),
    keep_average,
    keep_average,
]
REFUSED = [
    lambda run: torch.func.grad(lambda x: (x * run.model.embedding([1])).sum())(torch.ones(4)),
    lambda run: run.model.embedding.weight.register_hook(lambda gradient: gradient / 2),
    lambda run: torch.autograd.grad(run.model.embedding.weight.sum(), run.model.embedding.weight),
    lambda run: run.model.embedding.weight.clone()[1].sum().backward(),
]
# A large eps, or else the rounding of a gradient near zero would decide a whole step.
TORCHS = [
    functools.partial(torch.optim.SGD, momentum=0.8, weight_decay=0.1, nesterov=True),
    functools.partial(torch.optim.Adam, eps=0.01, amsgrad=True),
    functools.partial(torch.optim.AdamW, eps=0.01),
    functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
]


class Run:
    """All that it draws is the same on every rank, and with either embedding."""

    def __init__(self, comm, seed, ours):
        self.comm, self.ours, self.draw = comm, ours, random.Random(seed)
        self.average = None
        padding = self.draw.choice([None, None, 3])
        if ours:
            embedding = ws.Embedding(ws.from_tensor(comm, FULL), padding_idx=padding)
        else:
            embedding = torch.nn.Embedding.from_pretrained(FULL.clone(), False, padding)
        self.model = self.wrapped = Model(embedding).to(comm.device)
        self.ddp, self.least_lookups = comm.size > 1 or self.chance(0.2), 0
        if self.ddp:
            options = {"find_unused_parameters": self.chance(0.5)}
            self.least_lookups = 0 if options["find_unused_parameters"] else 1
            options["gradient_as_bucket_view"] = self.chance(0.5)
            self.wrapped = DistributedDataParallel(self.model, process_group=comm.group, **options)
        self.scaler = torch.amp.GradScaler(comm.device.type, enabled=self.chance(0.4))
        self.clip = ws.optim.clip_grad_norm_ if ours else clip_grad_norm_

        # A dense optimizer over all parameters is one with the rows' optimizer.
        whole, way = self.chance(0.6), self.draw.choice([{}, {"foreach": True}, {"fused": True}])
        dense = self.model if whole else self.model.head
        self.optimizers = [torch.optim.SGD(dense.parameters(), 0.1, **way)]
        kind = self.draw.choice(TORCHS)
        if self.chance(0.5):
            # torch's fused SGD leaves its momentum unset if the first step overflows.
            way = way if kind.func in (torch.optim.Adam, torch.optim.AdamW) else {}
            self.optimizers = [kind(self.model.parameters(), 0.1, **way)]
        elif ours:
            self.optimizers.append(ws.optim.SGD(embedding, 0.1))
        elif not whole:
            self.optimizers.append(torch.optim.SGD(embedding.parameters(), 0.1, **way))

    def chance(self, probability):
        return self.draw.random() < probability

    def gradients(self):
        found = [p.grad for p in self.model.parameters() if p.grad is not None]
        return found or [torch.zeros(1)]

    def zero(self):
        self.draw.choice(ZEROINGS)(self)

    def backward(self, synchronize=True, overflows=False, fails=False, last=False):
        counts = [self.draw.randint(self.least_lookups, 3) for _ in range(self.comm.size)]
        counts[0] += last  # a table that has an owner or several ranks never shows None
        seed, count = self.draw.randrange(10**6) + 10 * self.comm.rank, counts[self.comm.rank]
        lookups = [random_ids(12, 5, seed + i).to(self.comm.device) for i in range(count)]
        factor = self.draw.choice([None, None, 2.0])
        factor = torch.inf if overflows and self.comm.rank == self.comm.size - 1 else factor
        with self.wrapped.no_sync() if self.ddp and not synchronize else contextlib.nullcontext():
            hook, penalty = factor and (lambda g: g * factor), self.draw.choice(PENALTIES)
            loss = self.wrapped(lookups, hook, fails, self.chance(0.2) and penalty)
            with pytest.raises(BackwardError) if fails else contextlib.nullcontext():
                self.scaler.scale(loss).backward()

    def use_tools(self, overflows):
        tools = list(SCALINGS)
        unscaled = not self.scaler.is_enabled() or self.chance(0.6)
        order = self.draw.choice([1, -1])
        if unscaled:
            for optimizer in self.optimizers[::order]:
                self.scaler.unscale_(optimizer)
            if not overflows:
                tools += 2 * CLIPPING + ELEMENTWISE + DENSE
        for _ in range(self.draw.randint(0, 3)):
            self.draw.choice(tools)(self)

    def step(self):
        order, zeroes_between = self.draw.choice([1, -1]), self.chance(0.4)
        for optimizer in self.optimizers[::order]:
            has_gradients = any(p.grad is not None for p in optimizer.param_groups[0]["params"])
            if has_gradients:  # or a scaler refuses
                self.scaler.step(optimizer)
            # After an overflow a dense optimizer has yet to see the table's gradient.
            if zeroes_between and (order == 1 or not self.scaler.is_enabled()):
                optimizer.zero_grad()
        self.scaler.update()

    def iteration(self):
        if not self.ddp:
            self.model.embedding.requires_grad_(self.chance(0.9))
            if self.chance(0.15):
                self.backward(fails=True)
                if self.chance(0.5) or self.scaler.is_enabled():
                    self.backward(fails=True)
                self.zero()
        if self.chance(0.2):  # a batch that is given up
            self.backward(overflows=self.chance(0.5))
            self.zero()
        if self.chance(0.2) and not self.scaler.is_enabled():  # a step that is skipped
            self.backward()
            self.draw.choice(SCALINGS)(self)
        guarded = not self.scaler.is_enabled() and self.chance(0.5)
        overflows = (guarded or self.scaler.is_enabled()) and self.chance(0.3)
        for _ in range(self.draw.randint(0, 2)):
            self.backward(self.chance(0.5), overflows and self.chance(0.5))
        self.backward(True, overflows and self.chance(0.7), last=True)
        self.use_tools(overflows)
        if not guarded or all(gradient.isfinite().all() for gradient in self.gradients()):
            self.step()
        self.zero()
        for _ in range(self.draw.randint(0, 2)):
            self.draw.choice(WRITES)(self)

    def result(self):
        for _ in range(4):
            self.draw = random.Random(self.draw.random())
            self.iteration()
        models = [self.model] + ([self.average.module] if self.average else [])
        weights = [p.detach().cpu().clone() for model in models for p in model.parameters()]
        return weights, self.scaler.get_scale()


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu", "cuda")
def test_a_program_trains_as_with_torch(comm):
    for seed in range(100 if (comm.size, comm.device.type) == (1, "cpu") else 20):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "wholestore")
            ours = Run(comm, seed, ours=True).result()
        theirs = Run(comm, seed, ours=False).result()
        torch.testing.assert_close(
            ours, theirs, atol=1e-4, rtol=1e-4, msg=lambda m, seed=seed: f"program {seed}: {m}"
        )


@pytest.mark.backends("cpu")
def test_what_cannot_give_torchs_result_is_refused(comm):
    for tool in REFUSED:
        with pytest.raises(ws.WholeStoreError, match="; "):
            tool(Run(comm, 0, ours=True))
