"""A table in a `state_dict`, and the way back to plain tensors."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel

import wholestore as ws
from support.values import assert_same, everything, random_rows

FULL = random_rows(30, 8)


def model_with(embedding):
    torch.manual_seed(0)
    return torch.nn.Sequential(embedding, torch.nn.Linear(8, 3))


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_a_plain_model(state):
    plain = model_with(torch.nn.Embedding(30, 8))
    plain.load_state_dict(state)
    return plain.state_dict()


COPIES = [
    through_torch_save,
    through_a_plain_model,
    copy.deepcopy,
    lambda state: {name: tensor.clone() for name, tensor in state.items()},
    lambda state: {name: tensor.double().float() for name, tensor in state.items()},
    lambda state: safetensors.torch.load(safetensors.torch.save(state)),
]


@pytest.mark.ranks(1, 2)
def test_one_rank_copies_all_rows_or_is_refused(comm, place):
    model = model_with(ws.Embedding(ws.from_tensor(comm, FULL, **place.options)))
    state = model.state_dict()
    assert list(state) == ["0.weight", "1.weight", "1.bias"]
    if comm.size > 1 and not place.mapped:
        for make in (*COPIES, lambda state: state["0.weight"][0]):
            with pytest.raises((TypeError, RuntimeError), match=r"ws\.save"):
                make(state)
        copies = []
    else:
        copies = [make(state) for make in COPIES] if comm.rank == 0 else []
    set_model_state_dict(model, get_model_state_dict(model))
    model.load_state_dict(model_with(torch.nn.Embedding.from_pretrained(-FULL)).state_dict())
    assert_same(everything(model[0].weight), -FULL)
    for made in copies:
        assert_same(made["0.weight"].cpu(), FULL)
    if copies:  # a state dict stays a view
        assert_same(COPIES[-1](state)["0.weight"], -FULL)
    with pytest.raises(TypeError, match=r"ws\.save"):
        torch.save(model, io.BytesIO())


@pytest.mark.ranks(1, 2)
def test_a_write_through_a_state_dict_reaches_the_table_or_is_refused(comm):
    embedding = ws.Embedding(ws.from_tensor(comm, FULL))
    if comm.size == 1:
        embedding.state_dict()["weight"].mul_(2)
    else:
        with pytest.raises(ws.InvalidTypeError, match="use load_state_dict"):
            embedding.state_dict()["weight"].mul_(2)
        rows = embedding.state_dict()["weight"]
        for view in rows[:4], rows.T[1], rows.chunk(2)[1].view(-1), rows.data[3:][:2].detach():
            with pytest.raises(ws.InvalidTypeError, match="use load_state_dict"):
                view[:1] = 1
        assert_same(rows.T[2:].contiguous().cpu(), FULL.T[2:].contiguous())
        assert_same(everything(ws.from_tensor(comm, rows[3:9])), FULL[3:9])
    assert_same(everything(embedding.weight), FULL * (2 if comm.size == 1 else 1))


@pytest.mark.ranks(1, 2)
def test_safetensors_finds_that_two_names_are_one_table(comm, tmp_path):
    table = ws.from_tensor(comm, FULL)
    model = torch.nn.Sequential(ws.Embedding(table), ws.Embedding(table))
    safetensors.torch.save_model(model, path := tmp_path / f"{comm.rank}.safetensors")
    saved = safetensors.torch.load_file(path)
    assert list(saved) == ["0.weight"]
    assert_same(saved["0.weight"], FULL)


@pytest.mark.ranks(2)
def test_a_state_dict_loads_into_another_partition(comm):
    source = ws.Embedding(ws.from_tensor(comm, FULL, partition=[3, 27]))
    target = ws.create_embedding(comm, "distributed", "cpu", torch.float32, FULL.shape)
    target.load_state_dict(source.state_dict())
    assert_same(everything(target.weight), FULL)


@pytest.mark.ranks(2)
def test_the_full_state_dict_is_plain_and_on_rank_0(comm, place):
    model = model_with(ws.Embedding(ws.from_tensor(comm, FULL, **place.options))).to(comm.device)
    optimizer = ws.optim.Adagrad(model, initial_accumulator_value=0.5)
    full = ws.full_state_dict(DistributedDataParallel(model, process_group=comm.group))
    state = ws.full_state_dict(optimizer)
    model[0].reset_parameters()
    if comm.rank > 0:
        assert full == state == {}
    else:
        assert {(type(t), t.device.type) for t in full.values()} == {(torch.Tensor, "cpu")}
        assert_same(through_a_plain_model(full)["0.weight"], FULL)
        assert_same(full["1.weight"], model[1].weight.detach().cpu())
        assert_same(state["state"][0]["sum"], torch.full((30, 8), 0.5))
    with pytest.raises(ws.InvalidTypeError, match="rank 1: it takes a model"):
        ws.full_state_dict([model, None][comm.rank])
