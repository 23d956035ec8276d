"""The gradients of a collection, which stay whole calls until a tool asks for one table's."""

import copy
import sys

import pytest
import torch
from torch import nn

import wholestore as ws
from support.values import everything, random_ids, random_rows

pytestmark = pytest.mark.backends("cpu", "cuda")


def new_bags(comm, count):
    rows = [random_rows(5, 4, seed=seed) for seed in range(count)]
    return {f"f{n}": ws.EmbeddingBag.from_pretrained(r, False) for n, r in enumerate(rows)}, rows


def packed(comm, count, seed):
    """Two ids for each table, in one bag."""
    ids = random_ids(5, 2 * count, seed).to(comm.device)
    return ids, torch.arange(0, 2 * count + 1, 2, device=comm.device)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_an_iteration_runs_no_python_for_each_table(comm):
    def python_calls(count):
        tables = ws.EmbeddingCollection(new_bags(comm, count)[0])
        optimizer, given, calls = ws.optim.Adagrad(tables), packed(comm, count, 0), []
        for watched in (False, False, True):
            sys.setprofile((lambda _, event, __: calls.append(event)) if watched else None)
            optimizer.zero_grad()
            tables(*given).sum().backward()
            optimizer.step()
        sys.setprofile(None)
        return len(calls)

    assert python_calls(60) < python_calls(3) + 57


def halve_one(model):
    next(model.parameters()).grad.mul_(0.5)


def drop_one(model):
    list(model.parameters())[1].grad = None


TOOLS = {
    "none": lambda model: None,
    "halve one": halve_one,
    "drop one": drop_one,
    "torch's clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    "our clip": lambda model: ws.optim.clip_grad_norm_(model.parameters(), 0.5),
    "clip some": lambda model: ws.optim.clip_grad_norm_(list(model.parameters())[1:], 0.5),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("owners", [(3,), (1, 3), (2,), ()], ids=str)
def test_tools_and_several_optimizers_give_torchs_result(comm, owners):
    """Row optimizers own the tables up to each of `owners`, and torch's trains the rest."""
    for scales, tool in [(scales, tool) for scales in (False, True) for tool in TOOLS.values()]:
        bags, rows = new_bags(comm, 3)
        ours = ws.EmbeddingCollection(bags)
        theirs = nn.ModuleList(nn.EmbeddingBag.from_pretrained(r, False) for r in rows)
        weights, plain = list(ours.parameters()), torch.optim.SGD(theirs.parameters(), 0.1)
        spans = zip((0, *owners), owners, strict=False)
        optimizers = [ws.optim.SGD(weights[first:end], 0.1) for first, end in spans]
        optimizer = ws.optim.Combined(torch.optim.SGD(weights, 0.1), *optimizers)
        scaler = torch.amp.GradScaler(comm.device.type, enabled=scales)
        for step in range(3):
            overflows = scales and step == 1
            for seed in (2 * step, 2 * step + 1):
                loss = ours(*packed(comm, 3, 10 * seed + comm.rank)).square().sum()
                scaler.scale(loss * (torch.inf if overflows and comm.rank == 0 else 1)).backward()
                for rank in range(comm.size):
                    ids = packed(comm, 3, 10 * seed + rank)[0].view(3, 1, 2).cpu()
                    parts = [bag(its).square().sum() for bag, its in zip(theirs, ids, strict=True)]
                    (sum(parts) / comm.size).backward()
            scaler.unscale_(optimizer)
            if not overflows:
                tool(ours)
                tool(theirs)
                plain.step()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            plain.zero_grad()
        expected = [weight.detach() for weight in theirs.parameters()]
        torch.testing.assert_close(list(map(everything, weights)), expected)


@pytest.mark.ranks(1)
def test_a_copied_collection_trains_its_own_tables(comm):
    bags, rows = new_bags(comm, 2)
    tables = ws.EmbeddingCollection(bags)
    tables(*packed(comm, 2, 0)).sum().backward()
    copied = copy.deepcopy(tables)
    copied(*packed(comm, 2, 0)).sum().backward()
    torch.optim.SGD(copied.parameters(), 1).step()
    assert everything(tables["f0"].weight).equal(rows[0])
    assert (everything(copied["f0"].weight) - rows[0]).sum().item() == pytest.approx(-4)


@pytest.mark.ranks(1)
def test_hundreds_of_small_lookups_train_as_one_large_one(comm):
    rows, ids = random_rows(5, 4), random_ids(5, 1200, 0).to(comm.device)
    gradient = random_rows(1200, 4, seed=1).to(comm.device)
    many, one = (ws.Embedding.from_pretrained(rows, False) for _ in range(2))
    optimizer = ws.optim.SGD([many, one], 0.1)
    one(ids).backward(gradient)
    for part, its in zip(ids.split(2), gradient.split(2), strict=True):
        many(part).backward(its)
    optimizer.step()
    assert torch.equal(everything(many.weight), everything(one.weight))
    expected = rows.index_add(0, ids.cpu(), gradient.cpu(), alpha=-0.1)
    torch.testing.assert_close(everything(many.weight), expected, atol=1e-4, rtol=1e-4)

    given = [its.clone() for its in gradient.split(2)]
    torch.autograd.backward([many(part) for part in ids.split(2)], given)
    given[300].zero_()
    with pytest.raises(ValueError, match="changed in place"):
        optimizer.step()
