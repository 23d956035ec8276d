"""The weight as a Parameter and as a table, beside the plain Parameter of the same model."""

import copy
import functools
import gc
import weakref
from pathlib import Path

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import wholestore as ws
from support.values import assert_same, everything, random_ids, random_rows

pytestmark = [pytest.mark.ranks(1, 2), pytest.mark.backends("cpu", "cuda")]

FULL = random_rows(11, 4)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Model(nn.Module):
    """Its weight is looked up by a forward of its own, pooled, kept in a list, and tied."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.bags = Scaled(11, 4, padding_idx=3), nn.EmbeddingBag(11, 4)
        self.mix, self.out = nn.Linear(4, 4), nn.Linear(4, 11, bias=False)
        self.bags.weight = self.out.weight = self.words.weight
        self.decayed = [self.words.weight]

    def forward(self, ids):
        scores = self.out(self.mix(self.words(ids[:, 0]) + self.bags(ids)))
        return F.cross_entropy(scores, ids[:, 1]) + self.decayed[0].square().mean()


def twins(comm, make=Model, **options):
    return ws.shard_embeddings(comm, make().to(comm.device), **options), make().to(comm.device)


def ids_of(comm, step):
    return random_ids(11, 6, 10 * step + comm.rank).view(3, 2).to(comm.device)


def train(comm, model, optimizer, steps):
    wrapped = DistributedDataParallel(model, process_group=comm.group)
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            (loss := wrapped(ids_of(comm, step))).backward()
            torch.distributed.all_reduce(loss := loss.detach())
            return loss / comm.size

        optimizer.step(closure)


def assert_alike(ours, theirs):
    weights = ([p.detach().cpu().clone() for p in model.parameters()] for model in (ours, theirs))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)


class Lookahead(optim.Optimizer):
    """Calls another optimizer over the same groups, and mixes elements through a norm."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters, 0.1, eps=1e-3)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure):
        closure()
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.div_(parameter.data.norm())


OPTIMIZERS = [
    *(
        functools.partial(kind, lr=0.05, eps=1e-3, weight_decay=0.1)
        for kind in (optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.NAdam)
    ),
    functools.partial(optim.AdamW, lr=0.05, eps=1e-3, fused=True),
    functools.partial(optim.RAdam, lr=0.05, foreach=True),
    functools.partial(optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, maximize=True),
    functools.partial(optim.LBFGS, lr=0.1, max_iter=3),
    *(optim.ASGD, optim.Rprop, optim.Adafactor, Lookahead),
]


@pytest.mark.parametrize("memory_type", ["auto", "distributed"])
def test_the_scripts_own_optimizer_gives_torchs_result(comm, memory_type):
    for make in OPTIMIZERS[:: 1 if memory_type == "auto" else 3]:
        models = twins(comm, memory_type=memory_type)
        for model in models:
            train(comm, model, make(model.parameters()), range(3))
        assert_alike(*models)


@pytest.mark.parametrize("keyed", [False, True])
def test_sparse_adam_updates_only_the_rows_that_were_looked_up(comm, keyed):
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, 4) if keyed else None
    if keyed:
        table.scatter(FULL, torch.arange(11))
    ours = ws.Embedding(table if keyed else ws.from_tensor(comm, FULL), sparse=True)
    ours.weight.update_limit = 0
    theirs = nn.Embedding.from_pretrained(FULL.clone(), False, sparse=True)
    optimizers = [optim.SparseAdam(model.parameters(), 0.1) for model in (ours, theirs)]
    for step in range(3):
        ids = random_ids(11, 2 * comm.size, step)
        ours(ids.view(-1, 2)[comm.rank]).square().sum().backward()
        (theirs(ids).square().sum() / comm.size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(everything(ours.weight), theirs.weight.detach())


@pytest.mark.parametrize("way", ["ws.save", "state_dict", "plain"])
@pytest.mark.backends("cpu")
def test_a_torch_optimizers_state_is_sharded_and_resumes(comm, tmp_path, way):
    def new():
        models = twins(comm)
        return [(model, optim.Adam(model.parameters(), 0.1, eps=1e-3)) for model in models]

    (ours, optimizer), (theirs, plain) = new()
    train(comm, ours, optimizer, range(2))
    train(comm, theirs, plain, range(2))
    assert len(optimizer.state[ours.words.weight]["exp_avg"].table.local()) <= -(-11 // comm.size)
    (resumed, again), _ = new()
    if way == "ws.save":
        ws.save(tmp_path, {"model": ours, "optimizer": optimizer})
        for _ in range(2):  # without state, and with it
            ws.load(tmp_path, {"model": resumed, "optimizer": again})
    else:
        model, source = (theirs, plain) if way == "plain" else (ours, optimizer)
        resumed.load_state_dict(model.state_dict())
        again.load_state_dict(copy.deepcopy(source.state_dict()))
    train(comm, resumed, again, range(2, 4))
    train(comm, theirs, plain, range(2, 4))
    assert_alike(resumed, theirs)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("combined", [True, False])
@pytest.mark.backends("cpu")
def test_a_released_checkpoint_whose_dense_state_lists_the_anchor_resumes(comm, combined, strict):
    """Release 0.2 saved it after two such steps. It is never made again."""

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(6, 2), nn.Linear(2, 1))

    def steps(model, optimizers, numbers):
        for step in numbers:
            model(torch.tensor([step, 3])).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    ours, theirs = twins(comm, make)
    given = {"dense": optim.Adam(ours.parameters()), "rows": ws.optim.Adagrad(ours)}
    given = {"combined": ws.optim.Combined(*given.values())} if combined else given
    path = Path(__file__).parents[1] / "fixtures/checkpoint-anchors"
    ws.load(path, {"model": ours, **given}, strict=strict)
    steps(ours, given.values(), range(2, 4))
    plain = optim.Adam(theirs[1].parameters(), 0.1), optim.Adagrad(theirs[0].parameters(), 0.1)
    steps(theirs, plain, range(4))
    assert_alike(ours, theirs)


def test_limits_are_stated_and_can_be_raised(comm):
    ours, _ = twins(comm, read_limit=100, update_limit=20)
    weight, optimizer = ours.words.weight, optim.SGD(ours.parameters(), 1)
    ours.words(ids_of(comm, 0)).sum().backward()
    for read in (lambda: weight.T, lambda: weight.data.sum(), lambda: weight.grad.abs()):
        with pytest.raises(ws.InvalidValueError, match=r"176 bytes.*weight\.read_limit"):
            read()
    with pytest.raises(ws.InvalidValueError, match=r"ws\.optim.*weight\.update_limit"):
        optimizer.step()
    assert weight[2:].shape == (9, 4)
    assert weight.grad.isfinite().all()
    assert nn.utils.clip_grad_norm_(weight, 1) > 1
    before = everything(weight)
    weight.read_limit = weight.update_limit = 176
    optimizer.step()
    assert (weight.detach().cpu() - before).norm().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.backends("cpu")
def test_initializers_past_the_read_limit_draw_by_blocks(comm):
    weight = ws.Embedding(3000, 8).weight
    weight.read_limit, bound = 0, (6 / 3008) ** 0.5
    for init, law in [
        (functools.partial(nn.init.normal_, std=0.02), scipy.stats.norm(0, 0.02)),
        (nn.init.xavier_uniform_, scipy.stats.uniform(-bound, 2 * bound)),
        (lambda w: w.data.uniform_(2, 3).sub_(1), scipy.stats.uniform(1, 1)),
    ]:
        torch.manual_seed(comm.rank)
        init(weight)
        rows = everything(weight)
        assert len(rows.unique(dim=0)) == 3000
        assert scipy.stats.kstest(rows.flatten(), law.cdf).pvalue > 1e-3


@pytest.mark.backends("cpu")
def test_a_weight_on_a_disk_may_exceed_its_memory(comm, tmp_path):
    disk = ws.Disk(tmp_path, memory=2**20)
    embedding = ws.create_embedding(comm, "auto", disk, torch.float32, [20_000, 64])
    nn.init.normal_(embedding.weight, std=0.5)
    embedding.weight.data.mul_(4)
    embedding.weight.data[:10] = 0
    rows = torch.cat([embedding.gather(ids) for ids in torch.arange(20_000).split(1000)])
    assert (rows[:10].any(), rows[10:].std().item()) == (False, pytest.approx(2, rel=0.01))
    embedding([1]).sum().backward()
    with pytest.raises(ws.InvalidTypeError, match=r"lies on disk.*ws\.optim"):
        optim.SGD(embedding.parameters()).step()


def test_what_no_torch_optimizer_can_train_is_refused(comm):
    keyed = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, 4))
    narrow = ws.shard_embeddings(comm, nn.Embedding(11, 4), dtype=torch.bfloat16)
    quantized = ws.Embedding(ws.from_tensor(comm, FULL).quantize("int8"))
    for model, text in [(keyed, "is keyed"), (narrow, "small updates"), (quantized, "requires_")]:
        model([1]).sum().backward()
        with pytest.raises(ws.WholeStoreError, match=text):
            optim.Adam(model.parameters()).step()


@pytest.mark.ranks(2)
def test_ranks_whose_torch_optimizers_differ_are_told(comm):
    embedding = ws.Embedding(ws.from_tensor(comm, FULL))
    embedding([1]).sum().backward()
    with pytest.raises(ws.MismatchError):
        optim.SGD(embedding.parameters(), 1 + comm.rank).step()
    with pytest.raises(ws.MismatchError, match=r"norm of order 2\.0 of a table's gradient"):
        embedding.weight.grad.norm() if comm.rank == 0 else comm.barrier()
    with pytest.raises(ws.MismatchError, match="write to a weight"):
        embedding.weight.data[comm.rank] = 0
    assert_same(everything(embedding.weight), FULL)


@pytest.mark.backends("cpu")
def test_the_modules_take_torchs_arguments(comm):
    ids, nested = torch.tensor([[1, 2, 2], [0, 1, 4]]), [torch.tensor([1, 2]), torch.tensor([3])]
    nested = torch.nested.nested_tensor(nested, layout=torch.jagged)
    for name, arguments, given in [
        ("Embedding", (5, 3, -4, 1.5, 1.0, True), ids),
        ("EmbeddingBag", (5, 3, None, 2.0, False, "max", False, None, False, 1), ids),
        ("EmbeddingBag", (5, 3), nested),
    ]:
        results = []
        for library in (ws, nn):
            torch.manual_seed(0)
            module = getattr(library, name)(*arguments)
            assert isinstance(module, getattr(nn, name))
            (rows := module(input=given)).square().sum().backward()
            results.append((rows, module.weight.detach().clone(), module.weight.grad.to_dense()))
        torch.testing.assert_close(*results)
    for kind in (ws.Embedding, ws.EmbeddingBag):
        module = kind.from_pretrained(FULL, freeze=False, sparse=True, scale_grad_by_freq=False)
        assert isinstance(module.weight, nn.Parameter)
        assert not kind.from_pretrained(module.weight).weight.requires_grad
        assert kind(module.weight).weight is module.weight
        assert module.weight.requires_grad


def test_the_weight_is_still_its_table(comm):
    weight = ws.Embedding(ws.from_tensor(comm, FULL, memory_type="continuous")).weight
    assert isinstance(weight, ws.WholeTensor)
    assert (weight.memory_type, len(weight.view())) == ("continuous", 11)
    assert_same(weight.local().cpu(), FULL[slice(*weight.row_range)])
    assert_same(weight.gather([2]).cpu(), FULL[2:3])
    assert weight.topk(FULL[:1], 1, metric="l2")[1].tolist() == [[0]]
    assert_same(weight.topk(2).values.detach().cpu(), FULL.topk(2).values)
    copied = weight.clone()
    weight[[comm.rank]] = 7
    comm.barrier()
    assert everything(weight)[: comm.size].eq(7).all()
    assert_same(everything(copied), FULL)
    weight.resize(12)
    assert weight.shape == (12, 4)


def test_views_follow_the_rows_and_write_to_them(comm):
    ours, theirs = (model.words.weight for model in twins(comm))
    results = []
    for weight in (ours, theirs):
        columns, (top, bottom) = weight.T, weight.data.chunk(2)
        top[1:][0].fill_(5)
        F.relu(bottom, inplace=True)
        for row in weight.detach()[:2]:
            row *= 2
        with torch.inference_mode():
            torch.neg(top[2], out=top[3])
        with pytest.raises((RuntimeError, TypeError), match=r"in.place"):
            columns[0].zero_()
        (columns[1] * columns[2]).sum().backward()
        results.append([t.detach().cpu().clone() for t in (weight, columns, top, weight.grad)])
    torch.testing.assert_close(results[0][:3], results[1][:3])
    torch.testing.assert_close(results[0][3].to_dense(), results[1][3])
    assert ours.is_cuda or not ours.detach()[0].numpy().flags.writeable


def test_a_view_takes_hooks_and_has_a_gradient(comm):
    results = []
    for model in twins(comm):
        rows = model.words.weight[1:4]
        rows.register_hook(torch.neg)
        rows.retain_grad()
        loss = rows.T.square().sum()
        (by_rows,) = torch.autograd.grad(loss, rows, retain_graph=True)
        loss.backward()
        results.append((by_rows, rows.grad, model.words.weight.grad.to_dense()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_cast_of_the_model_keeps_the_parameter_and_its_gradient(comm, swaps):
    ours, theirs = twins(comm)
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        for model in (ours, theirs):
            optimizer, weight = optim.SGD(model.parameters(), 0.1), model.words.weight
            model(torch.tensor([[1, 2]], device=comm.device)).backward()
            assert model.double().words(ids_of(comm, 0)).dtype == torch.float64
            assert model.float().out.weight is weight
            optimizer.step()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)
    assert_alike(ours, theirs)


class Product(torch.autograd.Function):
    """As a fused output layer, which is handed the weight itself."""

    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return rows @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ rows


def test_autograd_functions_and_inputs(comm):
    models = twins(comm)
    for model in models:
        weight, ids = model.words.weight, torch.tensor([1, 2], device=comm.device)
        Product.apply(model.words(ids), weight).tanh().sum().backward()
        model(ids.view(1, 2)).backward(inputs=[weight])
        model(ids.view(1, 2)).backward(inputs=[model.mix.bias])
        torch.utils.checkpoint.checkpoint(torch.sin, weight, use_reentrant=True).sum().backward()
        optim.SGD(model.parameters(), 0.1).step()
    assert_alike(*models)


@pytest.mark.ranks(2)
def test_ddp_with_a_rank_that_uses_only_the_table(comm):
    class Either(Model):
        def forward(self, ids):
            rows = self.words(ids)
            return (self.mix(rows) if comm.rank else rows).square().sum()

    models = twins(comm, Either)
    for model in models:
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        for step in range(2):
            wrapped(ids_of(comm, step)).backward()
            optim.SGD(model.parameters(), 0.01).step()
    assert_alike(*models)


@pytest.mark.backends("cpu")
def test_a_keyed_table_takes_part_where_that_has_a_meaning(comm):
    table = ws.create_keyed_tensor(comm, "cpu", torch.float32, 2)
    model, keys = nn.Sequential(ws.Embedding(table)), [-(2**63), 7]
    weight, optimizer = model[0].weight, ws.optim.SGD(model, 1)
    table.scatter(torch.ones(2, 2), keys)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    average.update_parameters(model)
    (6 * weight[[7, 8]]).sum().backward()
    assert len(table) == 2
    assert nn.utils.clip_grad_norm_(weight, 100).item() == pytest.approx(72**0.5)
    nn.utils.clip_grad_value_(weight, 2)
    optimizer.step()
    weight.data.mul_(3)
    table.scatter(torch.full((1, 2), 5.0), [9])
    average.update_parameters(model)
    assert weight.gather([*keys, 9])[:, 0].tolist() == [3, -3, 5]
    assert average.module[0].gather([*keys, 9])[:, 0].tolist() == [2, -1, 5]
    for use in (lambda: weight.T, lambda: weight[1:], lambda: nn.init.normal_(weight)):
        with pytest.raises(ws.InvalidTypeError, match="keyed table"):
            use()


@pytest.mark.backends("cpu")
def test_resize_token_embeddings(comm):
    transformers = pytest.importorskip("transformers")

    def make():
        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config).eval()

    models = twins(comm, make)
    for model in models:
        torch.manual_seed(1)
        model.resize_token_embeddings(14)
        ids = torch.tensor([[13, 2, 12]])
        model(ids, labels=ids).loss.backward()
        optim.SGD(model.parameters(), 0.1).step()
    assert isinstance(models[0].lm_head.weight, ws.WholeTensor)
    assert_alike(*models)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_a_dropped_model_frees_its_table_at_once(comm):
    optim.SGD([torch.ones(1)])  # the first one is kept by the frames of an import
    gc.disable()
    try:
        for kind in (optim.Adam, ws.optim.Adam):
            model = nn.Sequential(ws.Embedding(5, 2))
            optimizer, table = kind(model.parameters()), weakref.ref(model[0].table)
            model([1]).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            model([1]).sum().backward()
            del model, optimizer
            assert table() is None
    finally:
        gc.enable()
