"""What `ws.Embedding` shares with `nn.Embedding`, and replacing one by the other."""

import copy
import functools
from unittest import mock

import pytest
import scipy.stats
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.values import assert_same, everything, random_ids, random_rows

FULL = random_rows(30, 8)


@pytest.mark.backends("cpu", "cuda")
def test_attributes_and_from_pretrained(comm):
    ours = ws.Embedding.from_pretrained(FULL, True, -1, memory_type="distributed")
    theirs = nn.Embedding.from_pretrained(FULL, True, -1).to(comm.device)
    for name in ("num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type"):
        assert getattr(ours, name) == getattr(theirs, name)
    ours_read, theirs_read = (
        (w.size(), w.size(-1), w.device, w.ndim, w.dim(), w.numel())
        for w in (ours.weight, theirs.weight)
    )
    assert ours_read == theirs_read
    assert (ours([0]).requires_grad, ours.weight.memory_type) == (False, "distributed")
    assert ws.Embedding.from_pretrained(ours.weight, freeze=False)([0]).requires_grad


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("norm_type", [2.0, 1.0])
def test_max_norm(comm, place, norm_type):
    options = {"freeze": False, "max_norm": 2.5, "norm_type": norm_type}
    ours = ws.Embedding.from_pretrained(FULL, **options, **place.options)
    theirs = nn.Embedding.from_pretrained(FULL.clone(), **options)
    optimizers = ws.optim.SGD(ours, 1, reduce="sum"), torch.optim.SGD(theirs.parameters(), 1)
    for step in range(2):
        ids = random_ids(30, 6 * comm.size, step).view(comm.size, 2, 3)
        found, expected = ours(ids[comm.rank]), theirs(ids)
        torch.testing.assert_close(found.cpu(), expected[comm.rank])
        for rows, optimizer in zip((found, expected), optimizers, strict=True):
            rows.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(everything(ours.weight), theirs.weight.detach())


def test_reset_parameters_is_the_same_on_any_layout(pool):
    def reset(comm, init, partition=None):
        embedding = ws.create_embedding(
            comm, "auto", "cpu", torch.float32, [9000, 256], padding_idx=1, partition=partition
        )
        embedding.reset_parameters(init=init)
        rows = everything(embedding.weight)
        assert not rows[1].any()
        assert len(rows[:, :4].unique(dim=0)) == len(rows)
        return rows[::7, ::16].clone()

    bound = (6 / (9000 + 256)) ** 0.5
    for init, law in [
        (None, scipy.stats.norm()),
        (nn.init.xavier_uniform_, scipy.stats.uniform(-bound, 2 * bound)),
        (functools.partial(nn.init.trunc_normal_, a=-1, b=1), scipy.stats.truncnorm(-1, 1)),
    ]:
        (alone,) = pool.run(reset, "cpu", 1, init=init)
        assert_same(pool.run(reset, "cpu", 2, init=init, partition=[5000, 4000])[0], alone)
        assert scipy.stats.kstest(alone.flatten(), law.cdf).pvalue > 1e-3


@pytest.mark.backends("cpu")
def test_rows_without_elements_take_no_time(comm):
    embedding = ws.create_embedding(comm, "auto", "cpu", torch.float32, [2**47, 0])
    embedding.reset_parameters(init=nn.init.uniform_)
    copied = ws.from_tensor(comm, torch.empty(2**47, 0)).clone()
    assert embedding([2**46]).shape == copied[[0]].shape == (1, 0)


@pytest.mark.ranks(2)
def test_a_clone_keeps_a_moving_average(comm, place):
    table = ws.from_tensor(comm, FULL, partition=[7, 23], **place.options)
    table.freeze()
    average = table.clone()
    assert (average.memory_type, average.row_range) == (table.memory_type, table.row_range)
    average.local().lerp_(3 * table[slice(*table.row_range)].to(average.local().device), 0.5)
    comm.barrier()
    torch.testing.assert_close(everything(average), 2 * FULL)
    assert_same(everything(table), FULL)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("rows", [4, 2**20])
def test_from_tensor_refuses_rows_that_differ_between_ranks(comm, rows):
    with pytest.raises(ws.MismatchError, match="rows with the checksum"):
        ws.from_tensor(comm, torch.full((rows, 2), comm.rank))
    assert ws.from_tensor(comm, torch.ones(2, rows).t() if comm.rank else torch.ones(rows, 2))


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
def test_another_librarys_ids_are_read_once_and_then_handed_back(comm):
    events = []

    class Foreign:
        def __dlpack__(self, **options):
            events.append("read")
            return torch.tensor([1, 2]).__dlpack__(**options)

        def __dlpack_device__(self):
            return torch.ones(1).__dlpack_device__()

    def hand_back(*arrays):
        events.extend("handed back" for array in arrays if isinstance(array, Foreign))

    embedding = ws.Embedding.from_pretrained(FULL, freeze=False)
    with mock.patch.object(comm._job.runtime, "hand_back", hand_back):
        assert_same(embedding(Foreign()).detach(), FULL[1:3])
    assert events == ["read", "handed back"]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(30, 4, padding_idx=0)
        self.more = nn.ModuleDict({"again": self.users, "tied": nn.Embedding(30, 4, padding_idx=0)})
        self.more.tied.weight = self.users.weight
        self.small, self.fixed = nn.Embedding(3, 4), nn.Embedding(30, 4).requires_grad_(False)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        rows = self.users(ids) * self.more.again(ids.flip(0)) + self.more.tied(ids // 2)
        return self.head(rows + self.small(ids % 3) + self.fixed(ids)).square().mean()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("seeded_alike", [False, True])
def test_a_model_moves_over_in_two_lines(comm, tmp_path, seeded_alike, scaled):
    def train(model, optimizer):
        wrapped = DistributedDataParallel(model, process_group=comm.group)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        scaler = torch.amp.GradScaler(comm.device.type, enabled=scaled)
        for step in range(4):
            optimizer.zero_grad()
            loss = wrapped(random_ids(30, 9, 10 * step + comm.rank).to(comm.device))
            overflows = scaled and (step, comm.rank) == (1, 1)
            scaler.scale(loss * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

    def combined(model):
        dense = torch.optim.Adagrad(model.parameters(), 0.1)
        return ws.optim.Combined(dense, ws.optim.Adagrad(model, 0.1))

    torch.manual_seed(0 if seeded_alike else comm.rank)
    plain = Towers().to(comm.device)
    model = ws.shard_embeddings(comm, copy.deepcopy(plain), min_rows=10, memory_type="distributed")
    assert model.users.weight is model.more.tied.weight
    assert (type(model.small), type(model.fixed)) == (nn.Embedding, ws.Embedding)
    train(model, optimizer := combined(model))
    train(plain, torch.optim.Adagrad(plain.parameters(), 0.1))
    full = ws.full_state_dict(model)
    if comm.rank == 0:
        torch.testing.assert_close(full, plain.cpu().state_dict())

    ws.save(tmp_path, {"optimizer": optimizer})
    ws.load(tmp_path, {"optimizer": (resumed := combined(model))})
    torch.testing.assert_close(*(ws.full_state_dict(o).get("state") for o in (resumed, optimizer)))
    assert [group["lr"] for group in resumed.param_groups] == [0.1 / 16] * 2


@pytest.mark.ranks(2)
def test_without_ddp_a_combined_optimizer_skips_on_all_ranks(comm):
    model = nn.Sequential(ws.Embedding.from_pretrained(torch.zeros(2, 1), False), nn.Linear(1, 1))
    nn.init.ones_(model.to(comm.device)[1].weight)
    bias = model[1].bias.item()
    optimizer = ws.optim.Combined(torch.optim.SGD(model.parameters(), 1), ws.optim.SGD(model, 1))
    scaler = torch.amp.GradScaler(comm.device.type)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model([comm.rank]).sum() * (factor if comm.rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert everything(model[0].weight).tolist() == [[-0.5], [-0.5]]
    assert model[1].bias.item() == pytest.approx(bias - 1)


@pytest.mark.backends("cpu")
def test_what_cannot_move_is_refused_or_left(comm):
    def after(change):
        model = nn.Sequential(nn.Embedding(9, 2), nn.Embedding(5, 2))
        model.kept = change(model[1].weight)
        return model

    for model, options, text in [
        (after(lambda weight: weight.register_hook(torch.neg)), {}, "of 1 has a hook"),
        (after(lambda weight: weight.sum().backward()), {}, "zero_grad"),
        (after(lambda weight: [weight.data]), {}, "shares its memory"),
        (after(id), {"location": "cpu"}, "no option 'location'"),
        (DistributedDataParallel(Towers()), {}, "before wrapping"),
        (nn.Sequential(nn.Embedding(5 + comm.rank, 2)), {}, "different calls"),
    ]:
        with pytest.raises(ws.WholeStoreError, match=text):
            ws.shard_embeddings(comm, model, **options)
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}

    used = ws.shard_embeddings(comm, after(torch.square))
    with pytest.raises(ws.InvalidValueError, match="from before shard_embeddings"):
        used.kept.sum().backward()

    model = nn.Sequential(
        nn.EmbeddingBag(5, 2, scale_grad_by_freq=True),
        nn.Embedding(500, 8, device="meta", dtype=torch.bfloat16),
    )
    ws.shard_embeddings(comm, model, dtype=torch.float32)
    assert (type(model[0]), model[1]([0]).dtype) == (nn.EmbeddingBag, torch.bfloat16)
    assert everything(model[1].weight).std().item() == pytest.approx(1, abs=0.05)
    dense = torch.optim.SGD(model.parameters())
    with pytest.raises(ws.InvalidValueError, match="same parameter"):
        ws.optim.Combined(dense, dense)
