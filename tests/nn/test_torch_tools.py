"""An embedding among torch's training tools, beside nn.Embedding in the same loop."""

import warnings
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import wholestore as ws
from support.ranks import gathered
from support.values import assert_same, everything, random_ids, random_rows

FULL = random_rows(30, 8)


class Model(torch.nn.Module):
    def __init__(self, embedding, dense=True):
        super().__init__()
        torch.manual_seed(1)
        self.embedding, self.head = embedding, torch.nn.Linear(8, 3).requires_grad_(dense)

    def forward(self, ids):
        if ids is None:
            return self.head.weight.sum()
        # Several lookups, two of them identical.
        rows = self.embedding(ids) * self.embedding(ids) + self.embedding(ids.flip(0))
        return self.head(rows).float().square().mean()


class Run:
    """A model under DDP and its optimizers, with our embedding or with torch's."""

    def __init__(self, comm, place, ours, dense=True, **ddp):
        self.comm, self.ours = comm, ours
        if ours:
            self.embedding = ws.Embedding(ws.from_tensor(comm, FULL, **place))
        else:
            self.embedding = torch.nn.Embedding.from_pretrained(FULL.clone(), freeze=False)
        self.plain = Model(self.embedding, dense).to(comm.device)
        self.model = DistributedDataParallel(self.plain, process_group=comm.group, **ddp)
        self.optimizers = (
            [torch.optim.SGD(self.model.parameters(), lr=0.1)] if dense or not ours else []
        )
        if ours:
            self.optimizers.append(ws.optim.SGD(self.model, lr=0.1))
        self.clip = ws.optim.clip_grad_norm_ if ours else torch.nn.utils.clip_grad_norm_

    def loss(self, step):
        return self.model(random_ids(30, 9, 10 * step + self.comm.rank).to(self.comm.device))

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def weights(self):
        rows = everything(self.embedding.weight) if self.ours else self.embedding.weight
        return rows.detach().cpu(), self.plain.head.weight.detach().cpu()


def compare(comm, loop, place=None, tolerance=1e-5, **options):
    results = []
    for ours in (True, False):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "wholestore")
            run = Run(comm, place.options if place else {}, ours, **options)
            results.append((loop(run), run.weights()))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    assert not results[0][1][0].equal(FULL)


@pytest.mark.parametrize("dense", [True, False], ids=["with-dense", "alone"])
def test_under_ddp(comm, place, dense):
    def loop(run):
        for step in range(3):
            run.loss(step).backward()
            run.step()

    compare(comm, loop, place, dense=dense)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    "ddp", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str
)
def test_accumulation_and_every_way_to_zero(comm, ddp):
    def loop(run):
        zeroings = (
            run.model.zero_grad,
            lambda: run.model.zero_grad(set_to_none=False),
            run.optimizers[0].zero_grad,
            lambda: [optimizer.zero_grad() for optimizer in run.optimizers],
        )
        for step, zero in enumerate(zeroings):
            run.loss(step).backward()
            zero()
            with run.model.no_sync():
                run.loss(step + 5).backward()
            run.loss(step + 10).backward()
            run.loss(step + 15).backward()
            run.step()
            run.loss(step).backward()
            zero()
            run.step()

    compare(comm, loop, **ddp)


def test_under_autocast_and_no_grad(comm):
    def loop(run):
        with torch.no_grad():
            assert not run.embedding(torch.tensor([0], device=comm.device)).requires_grad
        with torch.autocast(comm.device.type, torch.bfloat16):
            assert run.embedding(torch.tensor([0], device=comm.device)).dtype == torch.float32
            loss = run.loss(0)
        loss.backward()
        run.step()

    compare(comm, loop)


@pytest.mark.parametrize("dense", [True, False], ids=["with-dense", "alone"])
@pytest.mark.parametrize("clips", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize("order", [1, -1], ids=["dense-first", "rows-first"])
def test_grad_scaler_unscales_and_an_overflow_on_one_rank_skips_on_all(comm, dense, clips, order):
    def loop(run):
        scaler, scales = torch.amp.GradScaler(comm.device.type, growth_interval=2), []
        for step in range(5):
            # Only the rows' gradient overflows.
            overflows = step == 1 and comm.rank == comm.size - 1
            hook = run.embedding.register_forward_hook(
                lambda module, ids, rows, factor=torch.inf if overflows else 1: (
                    rows.register_hook(lambda gradient: gradient * factor) and None
                )
            )
            for part in range(2):
                scaler.scale(run.loss(2 * step + part)).backward()
            hook.remove()
            if clips:
                for optimizer in run.optimizers:
                    scaler.unscale_(optimizer)
                run.clip(run.model.parameters(), 0.3)
            for optimizer in run.optimizers[::order]:
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            run.model.zero_grad()
        assert scales[1] < scales[0]
        return scales

    compare(comm, loop, dense=dense)


@pytest.mark.ranks(2)
def test_without_ddp_an_overflow_still_skips_on_all(comm, place):
    embedding = ws.Embedding(ws.from_tensor(comm, FULL, **place.options))
    optimizer, scaler = ws.optim.SGD([embedding], lr=1), torch.amp.GradScaler(comm.device.type)
    optimizer.step()
    for factor in (torch.inf, torch.inf, 1):
        scaler.scale(embedding([comm.rank]).sum() * (factor if comm.rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(embedding.gather([0, 1]), FULL[:2] - 0.5)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("torchs", [False, True], ids=["ours", "torchs"])
def test_clipping_covers_dense_and_row_gradients(comm, place, torchs):
    def loop(run):
        norms, run.clip = [], torch.nn.utils.clip_grad_norm_ if torchs else run.clip
        for step, (most, norm_type) in enumerate([(0.1, 2), (100, 2), (0.5, 1), (0.01, torch.inf)]):
            run.loss(step).backward()
            norms.append(run.clip(run.model.parameters(), most, norm_type).cpu())
            run.step()
        return norms

    compare(comm, loop, place)


@pytest.mark.parametrize("ddp", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}])
@pytest.mark.ranks(2)
def test_a_guard_sees_an_overflow_in_another_ranks_rows(comm, ddp):
    def loop(run):
        taken = []
        for step in range(4):
            factor = torch.nan if step % 2 and comm.rank else 1
            with run.embedding.register_forward_hook(
                lambda module, ids, rows, factor=factor: (
                    rows.register_hook(lambda gradient: gradient * factor) and None
                )
            ):
                run.loss(step).backward()
            taken.append(all(p.grad.isfinite().all() for p in run.model.parameters()))
            run.step() if taken[-1] else run.model.zero_grad()
        assert taken == [True, False, True, False]

    compare(comm, loop, **ddp)


@pytest.mark.ranks(1)
def test_lookups_follow_a_cast_of_the_model(comm):
    run = Run(comm, {}, ours=True)
    model, ids = run.plain, torch.arange(4, device=comm.device)
    model(ids).backward()
    assert model.to(torch.bfloat16)(ids).isfinite()
    assert_same(run.embedding(ids).detach(), FULL[:4].bfloat16())
    assert_same(run.embedding(ids, dtype=torch.float32).detach(), FULL[:4])
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.float().embedding(ids).dtype == run.embedding.table.dtype == torch.float32
    run.step()  # with the gradient from before the casts
    assert not run.weights()[0][:4].equal(FULL[:4])


@pytest.mark.ranks(1)
def test_a_cast_leaves_the_rows_and_a_copy_rounds_them(comm):
    embedding, ids = ws.Embedding(ws.from_tensor(comm, FULL)), torch.arange(len(FULL))
    assert_same(embedding.half().float().gather(ids), FULL)
    embedding.weight.data.copy_(embedding.weight.data.half())
    assert_same(embedding.gather(ids), FULL.half().float())


@pytest.mark.parametrize("wrap", ["compile", "checkpoint", "reentrant"])
def test_compiled_and_recomputed_models(comm, wrap):
    def loop(run):
        forward, seed = run.plain.forward, torch.ones((), requires_grad=True)
        if wrap == "compile":
            run.model = torch.compile(run.model, backend="aot_eager")
        else:
            run.plain.forward = lambda ids: checkpoint(
                lambda s: s * forward(ids), seed, use_reentrant=wrap == "reentrant"
            )
        for step in range(3):
            run.loss(step).backward()
            run.step()

    compare(comm, loop)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("owned", [False, True])
def test_gradients_that_no_step_uses_are_summed_by_row(comm, owned):
    embedding, alive = ws.Embedding(ws.from_tensor(comm, torch.zeros(3, 256))), []
    optimizer = ws.optim.SGD(embedding, 1) if owned else torch.optim.SGD([embedding.weight], 1)
    for _ in range(40):
        gradient = torch.ones(2048, 256, device=comm.device)
        embedding([1] * 2048).backward(gradient)
        alive.append(weakref.ref(gradient))
    assert sum(reference() is not None for reference in alive) <= 16
    optimizer.step()
    assert embedding.gather([0, 1, 2])[:, 0].tolist() == [0, -40 * 2048, 0]


@pytest.mark.ranks(1)
def test_ids_and_gradients_that_change_before_the_step(comm):
    embedding = ws.Embedding(ws.from_tensor(comm, FULL))
    optimizer = ws.optim.SGD([embedding], lr=1)
    ids, bias = (
        torch.tensor([0], device=comm.device),
        torch.zeros(8, device=comm.device, requires_grad=True),
    )
    rows = embedding(ids)
    ids += 1
    (2 * (rows + bias.view(1, 8))).sum().backward()
    bias.grad.mul_(100)  # which autograd may have made from the rows' own gradient
    with pytest.raises(ws.InvalidTypeError, match=r"call backward\(\)"):
        torch.autograd.grad(embedding([5]).sum(), embedding.weight)
    optimizer.step()
    assert_same(everything(embedding.weight), torch.cat([FULL[:1] - 2, FULL[1:]]))

    gradient = torch.ones(1, 8, device=comm.device)
    embedding(ids).backward(gradient)
    gradient.zero_()
    with pytest.raises(ValueError, match="changed in place"):
        optimizer.step()


@pytest.mark.ranks(3)
def test_torch_distributed_checkpoint_reshards(comm, place, tmp_path):
    def new(full, partition):
        model = Model(
            ws.Embedding(ws.from_tensor(comm, full, partition=partition, **place.options))
        )
        return model.to(comm.device), ws.optim.Adam(model)

    model, optimizer = new(FULL, [0, 7, 23])
    model(torch.arange(30, device=comm.device)).backward()
    optimizer.step()
    dcp.save(
        {"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path, process_group=comm.group
    )
    again, resumed = new(torch.zeros(30, 8), [20, 0, 10])
    dcp.load(
        {"model": again, "optimizer": resumed}, checkpoint_id=tmp_path, process_group=comm.group
    )
    assert_same(everything(again.embedding.weight), everything(model.embedding.weight))
    (saved,), (loaded,) = optimizer.state.values(), resumed.state.values()
    assert_same(everything(loaded["exp_avg"]), everything(saved["exp_avg"]))
    assert gathered(comm, loaded["step"]) == [1] * 3


@pytest.mark.ranks(2)
def test_accumulation_where_a_rank_skips_a_lookup(comm):
    def loop(run):
        for step in range(2):
            with run.model.no_sync():
                (run.loss(step) if comm.rank == step else run.model(None)).backward()
            run.model(None).backward()
            run.step()
            run.loss(step).backward()
            (run.loss(step + 2) if comm.rank == step else run.model(None)).backward()
            run.step()

    compare(comm, loop, find_unused_parameters=True)


def test_scaling_every_gradient_under_a_scaler_and_float16_compression(comm):
    def loop(run):
        run.model.register_comm_hook(comm.group, fp16_compress_hook)
        scaler = torch.amp.GradScaler(comm.device.type, init_scale=1024)
        for step, factor in enumerate((3, 0.01, 1)):
            scaler.scale(run.loss(step)).backward()
            for optimizer in run.optimizers:
                scaler.unscale_(optimizer)
            for parameter in run.model.parameters():
                parameter.grad *= factor
            for optimizer in run.optimizers:
                scaler.step(optimizer)
            scaler.update()
            run.model.zero_grad()

    compare(comm, loop, tolerance=2e-3)  # torch's rows travel as float16, and ours do not
