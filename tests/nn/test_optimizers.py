import functools

import pytest
import torch

import wholestore as ws
from support.ranks import on_gpu, record_transfers
from support.training import (
    PlainRowwiseAdagrad,
    train,
    with_a_parameter_per_row,
    with_sparse_optimizer,
)
from support.values import assert_same, awkward_keys, everything, random_ids, random_rows

with_one_step_count = functools.partial(with_a_parameter_per_row, shared_step=True)
DECAY = {"weight_decay": 0.1}
BETAS = {"betas": (0.8, 0.95), "eps": 1e-2}

# Ours, its options, torch's, and how torch's is driven.
CASES = [
    (ws.optim.SGD, {}, torch.optim.SGD, with_sparse_optimizer),
    (ws.optim.SGD, {"momentum": 0.9, **DECAY}, torch.optim.SGD, with_a_parameter_per_row),
    (
        ws.optim.Adagrad,
        {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
        torch.optim.Adagrad,
        with_sparse_optimizer,
    ),
    (ws.optim.Adagrad, DECAY, torch.optim.Adagrad, with_a_parameter_per_row),
    (ws.optim.RowwiseAdagrad, DECAY, PlainRowwiseAdagrad, with_a_parameter_per_row),
    (ws.optim.RMSprop, {"alpha": 0.9, **DECAY}, torch.optim.RMSprop, with_a_parameter_per_row),
    (ws.optim.Adam, {}, torch.optim.SparseAdam, with_sparse_optimizer),
    (ws.optim.Adam, BETAS, torch.optim.SparseAdam, with_sparse_optimizer),
    (
        ws.optim.Adam,
        {"per_row_step": True, **BETAS, **DECAY},
        torch.optim.Adam,
        with_a_parameter_per_row,
    ),
    (ws.optim.AdamW, BETAS, torch.optim.AdamW, with_one_step_count),
    (ws.optim.AdamW, {"per_row_step": True, **DECAY}, torch.optim.AdamW, with_a_parameter_per_row),
]


def check_against_torch(comm, place, full, case):
    ours, options, theirs, reference = case
    embedding = ws.Embedding(ws.from_tensor(comm, full, **place))
    train(comm, embedding, ours([embedding], lr=0.05, **options), range(4))
    options = {name: value for name, value in options.items() if name != "per_row_step"}
    expected = reference(full.float(), functools.partial(theirs, lr=0.05, **options), 4, comm.size)
    rows = everything(embedding.weight)
    torch.testing.assert_close(
        rows.float(), expected, atol=1e-5, rtol=0, msg=lambda m: f"{case}: {m}"
    )
    assert_same(rows[1::2], full[1::2])


@pytest.mark.ranks(1, 2, 3)
def test_optimizers_match_torch(comm, place):
    for case in CASES:
        check_against_torch(comm, place.options, random_rows(40, 12), case)


class ByKey:
    """Looks up a key for each id."""

    def __init__(self, comm, full):
        location, self.keys = "cuda" if on_gpu(comm) else "cpu", awkward_keys(len(full))
        self.weight = ws.create_keyed_tensor(comm, location, full.dtype, full.shape[1:])
        self.embedding = ws.Embedding(self.weight)

    def __call__(self, ids):
        return self.embedding(self.keys[ids])


@pytest.mark.ranks(1, 2)
def test_optimizers_match_torch_on_a_keyed_table(comm):
    full = random_rows(40, 12)
    for number, (ours, options, theirs, reference) in enumerate(CASES):
        table = ByKey(comm, full)
        early = slice(20 * (number % 2))  # the state is made for keys that are there, or none
        table.weight.scatter(full[early], table.keys[early])
        optimizer = ours(table.embedding, lr=0.05, **options)
        table.weight.scatter(full, table.keys)
        train(comm, table, optimizer, range(4))
        options = {name: value for name, value in options.items() if name != "per_row_step"}
        expected = reference(full, functools.partial(theirs, lr=0.05, **options), 4, comm.size)
        torch.testing.assert_close(table.weight[table.keys].cpu(), expected, atol=1e-5, rtol=0)


@pytest.mark.ranks(1, 2)
def test_rows_of_other_widths_and_float64(comm):
    for width, dtype in [
        (1, torch.float32),
        (7, torch.float64),
        (130, torch.float32),
        (2100, torch.float64),
    ]:
        for case in (CASES[4], CASES[8]):
            check_against_torch(comm, {}, random_rows(20, width).to(dtype), case)


@pytest.mark.ranks(3, 4)
def test_remainders_and_empty_shards(comm, place):
    check_against_torch(comm, place.options, random_rows(7 if comm.size == 3 else 2, 3), CASES[6])


@pytest.mark.ranks(1)
def test_duplicates_are_summed_before_the_update(comm, place):
    embedding = ws.create_embedding(comm, *place, torch.float32, [5], random_init=False)
    optimizer = ws.optim.Adagrad(embedding)
    embedding([3, 3]).backward(torch.tensor([1.0, 3.0], device=comm.device))
    optimizer.step()
    (state,) = optimizer.state.values()
    assert everything(state["sum"]).tolist() == [0, 0, 0, 16, 0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("reduce", "expected"), [("mean", -0.5), ("sum", -1.0)])
def test_a_rank_with_no_ids_or_no_backward_takes_part(comm, place, reduce, expected):
    embedding = ws.create_embedding(
        comm, *place, torch.float32, [10, 2, 2], random_init=False, padding_idx=5
    )
    optimizer = ws.optim.SGD([embedding], lr=0.5, reduce=reduce)
    for step in range(2):
        rows = embedding([0, 9, 5] if comm.rank == 1 else [])
        if comm.rank == 1 or step == 0:
            rows.sum().backward()
        optimizer.step()
    assert everything(embedding.weight)[:, 1, 1].tolist() == [expected, *[0] * 8, expected]


@pytest.mark.ranks(1)
def test_many_lookups_of_any_shapes_and_factors(comm):
    full = random_rows(40, 12)
    ours = ws.Embedding(ws.from_tensor(comm, full))
    theirs = torch.nn.Embedding.from_pretrained(full.clone(), freeze=False).to(comm.device)
    optimizers = ws.optim.SGD(ours, 0.01), torch.optim.SGD(theirs.parameters(), 0.01)
    shapes = [shape for shape in [(), (3,), (0,), (2, 3), (400,), (1, 2)] for _ in range(3)]
    for module, optimizer in zip((ours, theirs), optimizers, strict=True):
        for _ in range(2):
            for seed, shape in enumerate(shapes):
                ids = random_ids(40, torch.Size(shape).numel(), seed).view(shape)
                ids = ids.to(comm.device, torch.int32 if seed % 2 else torch.int64)
                module(ids).square().sum().backward()
            next(module.parameters()).grad.mul_(0.5)
        optimizer.step()
    torch.testing.assert_close(everything(ours.weight), theirs.weight.detach().cpu())


def test_a_step_without_any_gradient_does_not_count(comm):
    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [4, 2])
    optimizer = ws.optim.Adam(embedding.parameters())
    assert optimizer.step(lambda: 7) == 7
    assert [state["step"] for state in optimizer.state.values()] == [0]


@pytest.mark.ranks(3)
def test_the_same_run_gives_the_same_bits(comm, place):
    def run(threads):
        torch.set_num_threads(threads)
        embedding = ws.create_embedding(comm, *place, torch.bfloat16, [30, 8], seed=0)
        train(comm, embedding, ws.optim.Adam([embedding], lr=0.01), range(3))
        return everything(embedding.weight)

    before = torch.get_num_threads()
    assert_same(run(2), run(before))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_threads_do_not_change_a_step(comm):
    before, results = torch.get_num_threads(), []
    for threads in (4, 1):
        torch.set_num_threads(threads)
        embedding = ws.create_embedding(comm, "auto", "cpu", torch.float16, [9000, 32], seed=0)
        optimizer = ws.optim.RowwiseAdagrad(embedding)
        embedding(torch.arange(30_000) * 7 % 9000).backward(random_rows(30_000, 32).half())
        optimizer.step()
        results.append(embedding.weight.local())
    torch.set_num_threads(before)
    assert_same(*results)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [(torch.bfloat16, 1.0, 2**-11), (torch.float16, -1.0, 2**-13), (torch.float16, 0.0, 2**-27)],
)
def test_a_thousand_tiny_updates_add_up(comm, dtype, start, change):
    full = torch.full((8, 64), start, dtype=dtype)
    assert (full + change).equal(full)  # rounding to the nearest would lose each one
    embedding = ws.Embedding(ws.from_tensor(comm, full))
    optimizer = ws.optim.SGD([embedding], lr=change)
    gradient = -torch.ones(8, 64, device=comm.device)
    gradient[0] = 0
    for _ in range(1000):
        embedding(range(8), dtype=torch.float32).backward(gradient)
        optimizer.step()
    rows = everything(embedding.weight)
    assert (rows[1:].double().mean() - start) / (1000 * change) == pytest.approx(1, abs=0.03)
    assert rows[0].equal(full[0])


@pytest.mark.ranks(2)
def test_a_rank_sums_its_duplicates_before_sending(comm):
    embedding = ws.create_embedding(comm, "chunked", "cpu", torch.float32, [10, 100])
    optimizer = ws.optim.SGD([embedding])
    embedding([0, 1, 8, 9] * 50).sum().backward()
    sizes = record_transfers(comm)
    optimizer.step()
    assert sizes == [2 * 8, 2 * 400]


def test_schedulers_and_parameter_groups(comm):
    first, second = (
        ws.create_embedding(comm, "auto", "cpu", torch.float32, [3, 1], random_init=False)
        for _ in range(2)
    )
    optimizer = ws.optim.SGD([{"params": [first]}, {"params": second, "lr": 8.0}], lr=1.0)
    assert isinstance(optimizer, torch.optim.Optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        (first([0]) + second([0])).sum().backward()
        optimizer.step()
        scheduler.step()
    assert (first.gather(0).item(), second.gather(0).item()) == (-1.75, -14)


def test_bad_optimizers_are_refused(comm):
    def new(dtype):
        return ws.create_embedding(comm, "auto", "cpu", dtype, [4, 2])

    good = new(torch.float32)
    for error, text, params, options in [
        (TypeError, "torch.int32 cannot be trained", [new(torch.int32)], {}),
        (TypeError, "not a Parameter", torch.nn.Linear(1, 1).parameters(), {}),
        (TypeError, "not a WholeTensor", [good.table], {}),
        (ValueError, "no wholestore Embedding", [], {}),
        (ValueError, "twice", [{"params": good}, {"params": ws.Embedding(good.weight)}], {}),
        (ValueError, "lr must be at least 0", [good], {"lr": -1}),
        (ValueError, "betas", [good], {"betas": (0.9, 1.0)}),
        (ValueError, "reduce must be one of", [good], {"reduce": "avg"}),
    ]:
        with pytest.raises(error, match=text) as raised:
            ws.optim.Adam(params, **options)
        assert isinstance(raised.value, ws.WholeStoreError)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(2)
def test_ranks_must_agree_on_settings_and_fail_together(comm):
    embedding = ws.Embedding(ws.from_tensor(comm, torch.zeros(4, 1)))
    optimizer, clip = ws.optim.Adam(embedding, lr=1), ws.optim.clip_grad_norm_

    def load(change):
        state = optimizer.state_dict()
        change(state) if comm.rank else None
        optimizer.load_state_dict(state)

    def step_with(rate):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    embedding(range(4)).sum().backward()
    for differing, text in [
        (lambda: ws.optim.SGD(embedding, lr=[1.0, 0.125][comm.rank]), "lr=0.125"),
        (lambda: clip(embedding, [1.0, 2.0][comm.rank]), "max_norm=2.0"),
        (lambda: load(lambda state: state["state"][0].update(step=7)), r"counts \[7\]"),
        (lambda: step_with([1, 0.5][comm.rank]), "lr=0.5"),
    ]:
        with pytest.raises(ws.MismatchError, match=text):
            differing()
    optimizer.param_groups[0]["lr"] = 1
    for mistake in (
        lambda: ws.optim.SGD([embedding, 5][comm.rank]),
        lambda: ws.optim.SGD([[embedding], []][comm.rank]),
        lambda: ws.optim.SGD([{["params", "parms"][comm.rank]: embedding}]),
        lambda: clip([embedding, None][comm.rank], 1.0),
        lambda: clip(embedding, [1.0, "1"][comm.rank]),
        lambda: clip(embedding, 1.0, [2, 0][comm.rank]),
        lambda: load(dict.clear),
        lambda: load(lambda state: state["state"][0].pop("exp_avg")),
        lambda: load(lambda state: state["param_groups"][0].update(eps=-1)),
    ):
        with pytest.raises(ws.WholeStoreError, match="failed on rank 1"):
            mistake()
    step_with([1, torch.tensor(1.0)][comm.rank])
    torch.testing.assert_close(everything(embedding.weight), -torch.ones(4, 1))
