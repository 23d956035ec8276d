"""Ranks with unequal numbers of batches under DDP's join(), beside their twins in plain torch."""

import contextlib
import functools
import gc

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.twins import assert_twins, batch, new_model

pytestmark = pytest.mark.backends("cpu")


@pytest.mark.parametrize(
    ("batches", "memory_type", "rows"),
    [((2, 6), "chunked", False), ((6, 0), "distributed", False), ((4, 6), "distributed", True)],
)
def test_the_rank_that_runs_out_goes_on_serving_its_rows(comm, batches, memory_type, rows):
    """With accumulation, a schedule, clipping, and a lookup on each side of DDP's forward."""

    def run(ours):
        model = new_model(comm, ours, memory_type=memory_type)
        ddp = DistributedDataParallel(model)
        settings = {"lr": 0.1, "initial_accumulator_value": 0.01}
        optimizer = (torch.optim.Adagrad if rows else torch.optim.AdamW)(
            model.parameters(), **settings if rows else {"lr": 0.1}
        )
        if ours and rows:
            optimizer = ws.optim.Combined(optimizer, ws.optim.Adagrad(model, **settings))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with ddp.join():
            for step in range(batches[comm.rank]):
                ids = batch(comm, step)
                if step % 2 == 0:
                    optimizer.zero_grad()
                before = model[0](ids[:3]).square().mean()
                with contextlib.nullcontext() if step % 2 else ddp.no_sync():
                    (before + ddp(ids).square().mean() + model[0].weight[ids].mean()).backward()
                if step % 2:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                    optimizer.step()
                    schedule.step()
        assert optimizer.param_groups[-1]["lr"] == 0.1 * 0.5 ** (batches[comm.rank] // 2)
        return model

    assert_twins(run)


def test_a_rank_with_no_batch_finds_its_optimizer_after_gc_freeze(comm):
    def run(ours):
        ddp = DistributedDataParallel(model := new_model(comm, ours))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        gc.freeze()
        try:
            with ddp.join():
                for step in range(2 * comm.rank):
                    optimizer.zero_grad()
                    ddp(batch(comm, step)).square().mean().backward()
                    optimizer.step()
            assert gc.get_freeze_count() > 0
        finally:
            gc.unfreeze()
        return model

    assert_twins(run)


@pytest.mark.parametrize("batches", [(2, 6), (4, 0)])
def test_a_rank_that_ran_out_adds_no_gradient_to_a_step_on_a_copy(comm, batches):
    def run(ours):
        ddp = DistributedDataParallel(model := new_model(comm, ours))
        optimizer = torch.optim.Adafactor(model.parameters(), 0.1)
        with ddp.join():
            for step in range(batches[comm.rank]):
                optimizer.zero_grad()
                ddp(batch(comm, step)).square().mean().backward()
                optimizer.step()
        return model

    assert_twins(run)


class Clipping(torch.optim.SGD):
    """It needs an argument and the dense gradients, and a rank without batches has neither."""

    def step(self, most):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], most)
        super().step()


@pytest.mark.parametrize("batches", [(1, 3), (3, 0)])
@pytest.mark.parametrize("kind", [Clipping, torch.optim.AdamW])
def test_a_rank_that_ran_out_runs_none_of_the_scripts_code(comm, batches, kind):
    def run(ours):
        ddp = DistributedDataParallel(model := new_model(comm, ours))
        optimizer, hooked = kind(model.parameters(), 0.1), []
        clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.2)
        optimizer.register_step_pre_hook(lambda *_: hooked.append(clip()))
        with ddp.join():
            for step in range(batches[comm.rank]):
                optimizer.zero_grad()
                ddp(batch(comm, step)).square().mean().backward()
                optimizer.step(*[0.1] * (kind is Clipping))
        assert len(hooked) <= 2 * batches[comm.rank]  # a subclass's step may call them twice
        return model

    assert_twins(run)


def test_a_rank_that_ran_out_follows_each_call_of_a_closure(comm):
    class Twice(torch.optim.SGD):
        def step(self, closure):
            for _ in range(2):
                closure()
                super().step()

    def run(ours):
        def closure():
            optimizer.zero_grad()
            ddp(batch(comm, 0)).square().mean().backward()

        ddp = DistributedDataParallel(model := new_model(comm, ours))
        optimizer = Twice(model.parameters(), 0.1)
        with ddp.join():
            for _ in range(1 + comm.rank):
                optimizer.step(closure)
        return model

    assert_twins(run)


def test_an_overflow_on_a_rank_with_batches_skips_the_step_of_every_owner(comm):
    def run(ours):
        ddp = DistributedDataParallel(model := new_model(comm, ours))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
        scaler = torch.amp.GradScaler("cpu")
        with ddp.join():
            for step in range(1 + 3 * comm.rank):
                optimizer.zero_grad()
                loss = ddp(batch(comm, step)).square().mean() * (torch.inf if step == 2 else 1)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return model

    assert_twins(run)


def test_keys_and_collections_in_a_model_of_only_tables(comm):
    """Its twin makes the same calls on every rank, some of them with no ids."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            keyed = ws.create_keyed_tensor(comm, "cpu", torch.float32, [4], seed=0)
            plain = ws.from_tensor(comm, torch.ones(40, 4), memory_type="distributed")
            self.keyed, self.bags = ws.Embedding(keyed), ws.EmbeddingBag(plain, max_norm=1.5)
            self.both = ws.EmbeddingCollection({"a": self.keyed, "b": self.bags})
            at_one = ws.from_tensor(
                comm, torch.ones(40, 4), memory_type="distributed", partition=[0, 40]
            )
            self.packed = ws.EmbeddingCollection({"a": ws.EmbeddingBag(at_one, mode="sum")})

        def forward(self, ids):
            both = self.both({"a": ids + 40, "b": ids.view(-1, 2)})
            results = self.keyed(ids), self.bags(ids.view(-1, 3)), *both.values()
            for weights in None, ids / 40, (ids / 40).requires_grad_():
                results += (self.packed(ids, torch.arange(0, len(ids) + 1, 4), weights),)
            return sum(result.sin().sum() for result in results)

    def run(joins):
        ddp = DistributedDataParallel(model := Model())
        optimizer = ws.optim.Adam(model, 0.1)
        with Join([ddp], enable=joins):
            for step in range(1 if joins and comm.rank == 1 else 3):
                ddp(batch(comm, step)[: 12 * (step == 0 or comm.rank == 0)]).backward()
                ws.optim.clip_grad_norm_(model, 1.0)
                optimizer.step()
        return [
            p.gather(torch.arange(80 if p is model.keyed.weight else 40)) for p in ddp.parameters()
        ]

    torch.testing.assert_close(run(True), run(False))


def test_what_cannot_be_followed_raises_on_every_rank(comm):
    model = new_model(comm, True)
    ddp = DistributedDataParallel(model)
    with pytest.raises(ws.InvalidValueError, match="divide_by_initial_world_size"):
        ddp.join(divide_by_initial_world_size=False).__enter__()

    def clip_by_value():
        with ddp.join():
            for step in range(1 + comm.rank):
                ddp(batch(comm, step)).sum().backward()
                nn.utils.clip_grad_value_(model.parameters(), 0.1)

    with pytest.raises(ws.InvalidValueError, match="rank 0: it is out of batches"):
        clip_by_value()
    comm.barrier()
