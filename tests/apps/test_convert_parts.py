import numpy as np
import pytest
import torch

import wholestore as ws
from support.wholegraph import Reference, batches, contents, numbered, write_parts
from wholestore.apps.cli.main import main
from wholestore.apps.conversion.from_parts import BetaPowers, PartFiles, read_parts

READ = ("--from-parts", "--dtype=float32", "--dim=4")


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def trained(kind, **parameters):
    torch.manual_seed(0)
    reference = Reference(torch.randn(11, 4), kind, **parameters)
    for step in range(6):
        reference.step(*(part[0] for part in batches(step, 1, 10, 4)), 0.1)
    return reference


def write_embedding(prefix, reference, count):
    prefix.parent.mkdir(exist_ok=True)
    for name, array in {"embedding_tensor": reference.weight, **reference.states}.items():
        write_parts(f"{prefix}_{name}", array.astype(np.float32), count)


@pytest.mark.parametrize("kind", ["sgd", "adam", "adagrad", "rmsprop"])
def test_there_and_back_is_byte_for_byte_and_training_goes_on(kind, tmp_path):
    reference = trained(kind)
    write_embedding(tmp_path / "given/e", reference, 3)
    write_embedding(tmp_path / "wanted/e", reference, 12)
    assert convert(tmp_path / "given/e", tmp_path / "saved", *READ) == 0
    assert convert(tmp_path / "saved", tmp_path / "back/e", "--to-parts=12") == 0
    assert contents(tmp_path / "back") == contents(tmp_path / "wanted")

    with ws.init(device="cpu") as comm:
        emb = ws.open(comm, tmp_path / "saved")["emb"]
        opt = {
            "sgd": lambda: ws.optim.SGD([emb], 0.05),
            "adam": lambda: ws.optim.Adam([emb], 0.05, per_row_step=True),
            "adagrad": lambda: ws.optim.Adagrad([emb], 0.05, eps=1e-8),
            "rmsprop": lambda: ws.optim.RMSprop([emb], 0.05),
        }[kind]()
        ws.load(tmp_path / "saved", {} if kind == "sgd" else {"opt": opt})
        ids, gradients = torch.arange(11), torch.randn(11, 4)
        emb(ids).backward(gradients)
        opt.step()
        reference.step(ids, gradients, 0.05)
        np.testing.assert_allclose(emb.gather(ids), reference.weight, rtol=1e-4, atol=1e-5)


@pytest.mark.backends("cpu")
@pytest.mark.ranks(3)
def test_ranks_share_the_reading(comm, tmp_path):
    reference = trained("adam", beta1=0.5)
    if comm.rank == 0:
        write_embedding(tmp_path / "given/e", reference, 2)
    comm.barrier()
    files = PartFiles(tmp_path / "given/e", torch.float32, 4, None, None, (0.5, 0.999))
    ws.save(tmp_path / "saved", read_parts(comm, files, None, "opt"))
    assert convert(tmp_path / "saved", tmp_path / "back/e", "--to-parts=2") == 0
    comm.barrier()
    assert contents(tmp_path / "back") == contents(tmp_path / "given")


def test_a_plain_table(tmp_path, capsys):
    write_parts(tmp_path / "paper~year", np.arange(10), 4)
    write_parts(tmp_path / "paper~year", np.arange(8), 2)
    arguments = (tmp_path / "paper~year", tmp_path / "saved", "--from-parts", "--dtype=int64")
    assert convert(*arguments, "--dim=0") == 1
    assert "choose with --part-count" in capsys.readouterr().err
    assert convert(*arguments, "--dim=0", "--part-count=4", "--num-rows=9", "--name=year") == 0
    assert "year [9] of int64" in capsys.readouterr().out
    assert convert(tmp_path / "saved", tmp_path / "back/y", "--to-parts=1") == 0
    assert contents(tmp_path / "back") == {"y_part_0_of_1": np.arange(9).tobytes()}


def test_a_model_s_table_takes_the_state_that_is_named(tmp_path, capsys):
    with ws.init(device="cpu") as comm:
        tables = {name: ws.Embedding(ws.from_tensor(comm, numbered(3, 2))) for name in "ab"}
        model = torch.nn.ModuleDict(tables)
        adam, momentum = ws.optim.Adam(model), ws.optim.SGD([model.a], momentum=0.5)
        model.b(torch.tensor([1])).sum().backward()
        adam.step()
        ws.save(tmp_path / "saved", {"model": model, "adam": adam, "sgd": momentum})
    arguments = (tmp_path / "saved", tmp_path / "back/e", "--to-parts=1")
    for options, text in (
        ([], "choose one with --name"),
        (["--name=model.b"], "['adam.0', 'adam.1', 'sgd.0']"),
        (["--name=model.a", "--optimizer=sgd"], "no state for momentum"),
    ):
        assert convert(*arguments, *options) == 1
        assert text in capsys.readouterr().err
    assert convert(*arguments, "--name=model.a", "--optimizer=none") == 0
    assert list(contents(tmp_path / "back").values()) == [numbered(3, 2).numpy().tobytes()]
    assert convert(*arguments, "--name=model.b", "--optimizer=adam.1") == 0
    found = {name: np.frombuffer(data, "f4") for name, data in contents(tmp_path / "back").items()}
    assert found["e_m_part_0_of_1"] == pytest.approx([0, 0, 0.1, 0.1, 0, 0])
    assert found["e_beta12t_part_0_of_1"] == pytest.approx([0.9, 0.999] * 3)


@pytest.mark.parametrize(
    ("damage", "options", "text"),
    [
        ({}, ["--from-parts"], "pass --dtype and --dim"),
        ({}, ["--dim=4"], "without --from-parts, convert takes no --dim"),
        ({}, [*READ, "--relabel"], "--from-parts takes no --relabel"),
        ({}, [*READ, "--dim=5"], "--dtype or --dim is wrong"),
        ({}, [*READ, "--dim=2"], "rows disagree"),
        ({}, [*READ, "--num-rows=12"], "--num-rows is 12"),
        ({}, [*READ, "--part-count=2"], "give the files' prefix"),
        ({}, [*READ, "--betas", "0.8", "0.999"], "pass those of the training as --betas"),
        ({"e_v_part_0_of_1": b""}, READ, "rows disagree"),
        ({"e_state_sum_part_0_of_1": b""}, READ, "not those of one optimizer"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(damage, options, text, tmp_path, capsys):
    write_embedding(tmp_path / "e", trained("adam"), 1)
    for name, data in damage.items():
        (tmp_path / name).write_bytes(data)
    assert convert(tmp_path / "e", tmp_path / "saved", *options) == 1
    assert text in capsys.readouterr().err
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.5), (0, 0)])
def test_powers_come_back_even_once_they_have_stopped_falling(betas):
    factors, powers = np.array(betas, np.float32), [np.ones(2, np.float32)]
    for _ in range(110_000):
        powers.append(powers[-1] * factors)
    powers, known = torch.from_numpy(np.array(powers)), BetaPowers(betas)
    assert torch.equal(known.from_steps(torch.arange(len(powers))), powers)
    steps = known.to_steps(powers, 0)
    assert steps[:2].tolist() == [0, 1]
    assert torch.equal(known.from_steps(steps), powers)
