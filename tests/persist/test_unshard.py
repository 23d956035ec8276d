"""`ws.unshard`, whose copy must give the model's results: as it is, exported and compiled."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import wholestore as ws
from support.values import random_rows

KEYS = torch.tensor([2**63 - 1, -(2**63), -1, 0, 2**62, 7, 17850, -7])
ABSENT = torch.tensor([5, -2, 2**63 - 2])
FORMATS = [None, "int8", "int4", "fp8", "fp8/3"]


def table(comm, keyed, format=None, width=9, **options):
    rows = random_rows(len(KEYS), width).sigmoid() * 4 - 3
    if keyed:
        made = ws.create_keyed_tensor(comm, "cpu", torch.float32, [width], **options)
        made.scatter(rows[comm.rank :: comm.size], KEYS[comm.rank :: comm.size])
        comm.barrier()
    else:
        made = ws.from_tensor(comm, rows, **options)
    return made if format is None else made.quantize(format)


def ids(keyed, *shape):
    known = torch.cat([KEYS, ABSENT]) if keyed else torch.arange(len(KEYS))
    generator = torch.Generator().manual_seed(sum(shape))
    return known[torch.randint(len(known), shape, generator=generator)]


def offsets(bags, count):
    """With some empty bags, and the number of ids at the end."""
    inner = torch.randint(count + 1, [bags - 1], generator=torch.Generator().manual_seed(bags))
    return torch.cat([torch.tensor([0]), inner.sort().values, torch.tensor([count])])


def on_host(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, value)


def export(plain, inputs):
    shapes = torch.utils._pytree.tree_map(lambda _: {0: Dim.DYNAMIC}, inputs)
    return torch.export.export(plain, inputs, dynamic_shapes=shapes)


def assert_same_results(comm, model, inputs, exported=True):
    """`inputs(batch)` are its arguments. It is exported with one batch size and run with others."""
    with torch.no_grad():
        expected = {batch: on_host(model.eval()(*inputs(batch))) for batch in (6, 11, 1)}
    plain = ws.unshard(model)
    if comm.rank > 0:
        assert plain is None
        return None
    for run in [plain, export(plain, inputs(6)).module()] if exported else [plain]:
        for batch, results in expected.items():
            torch.testing.assert_close(run(*inputs(batch)), results)
    return plain


class EveryUse(nn.Module):
    def __init__(self, rows, padding):
        super().__init__()
        self.lone, self.features = ws.Embedding(rows), rows
        self.sums = ws.EmbeddingBag(rows, mode="sum", include_last_offset=True)
        self.means = ws.EmbeddingBag(rows, mode="mean", padding_idx=padding)
        self.greatest = ws.EmbeddingBag(rows, mode="max")
        self.head = nn.Linear(9, 2, device=rows.device)
        self.keyed = isinstance(rows, ws.KeyedTensor)

    def forward(self, square, flat, lengths, weights):
        ends = F.pad(lengths.cumsum(0), (1, 0))
        if self.keyed:
            own = self.features.contains(flat)
        else:
            own = self.features.gather(flat - 2, skip_negative=True) + self.lone.weight[flat - 8]
        return {
            "of its kind": own,
            "lone": self.head(self.lone(square)),
            "cast": self.lone(square, dtype=torch.float64),
            "own forward": F.embedding(square, self.lone.weight),
            "indexed": self.lone.weight[flat] + self.features[flat] + self.lone.gather(flat),
            "sums": self.sums(flat, ends, weights),
            "means": self.means(square),
            "greatest": self.greatest(flat, ends[:-1]),
        }


def every_input(keyed):
    def inputs(batch):
        weights = torch.linspace(-1, 1, 3 * batch)
        return (
            ids(keyed, batch, 4),
            ids(keyed, 3 * batch),
            offsets(batch, 3 * batch).diff(),
            weights,
        )

    return inputs


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("keyed", [False, True])
def test_every_kind_of_table_gives_its_results(comm, keyed, format):
    rows = table(comm, keyed, format)
    model = EveryUse(rows, -7 if keyed else 3)
    plain = assert_same_results(comm, model, every_input(keyed), format in (None, "fp8/3"))
    for look_up in (plain.lone, plain.features.__getitem__) if plain and not keyed else ():
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            look_up(torch.tensor([-1]))
    if plain is not None and format is not None:
        tensors = {t.data_ptr(): t for t in plain.buffers() if t.dim() == 2}
        (stored,) = tensors.values()  # once, and as small as the table
        assert stored.shape[1] == {"int8": 17, "int4": 9, "fp8": 13, "fp8/3": 21}[format]


class Towers(nn.Module):
    def __init__(self, comm):
        super().__init__()
        shared = ws.EmbeddingBag(table(comm, True, "int8"), mode="mean", padding_idx=0)
        self.tables = ws.EmbeddingCollection(
            {
                "seen": shared,
                "type": ws.EmbeddingBag(table(comm, True, width=4), mode="sum"),
                "bought": shared,
                "small": ws.EmbeddingBag(table(comm, True, "int4", width=5), mode="max"),
                "least": ws.EmbeddingBag(table(comm, True, "fp8/2", width=4), mode="sum"),
            }
        )

    def forward(self, packed, ends, square):
        named = self.tables({"bought": square, "type": (square.flatten(), ends[:1])})
        return self.tables(packed, ends), named, self.tables["seen"](square)


class Batched(nn.Module):
    """Takes the offsets with a column for each sample, so that torch sees the batch size."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, packed, lengths, square):
        return self.inner(packed, F.pad(lengths.T.flatten().cumsum(0), (1, 0)), square)


def tower_inputs(batch):
    lengths = offsets(5 * batch, 9 * batch).diff().view(5, batch).T.contiguous()
    return ids(True, 9 * batch), lengths, ids(True, batch, 3)


def test_a_collection_takes_dicts_and_packed_ids(comm):
    plain = assert_same_results(comm, Batched(Towers(comm)), tower_inputs)
    assert plain is None or plain.inner.tables(KEYS[:0], torch.tensor([0])).shape == (0, 31)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("format", [None, "int8"])
def test_weights_are_refused_where_the_model_refuses_them(comm, format):
    rows, packed, ends = table(comm, False, format), torch.tensor([1, 2]), torch.tensor([0, 2])
    for module in ws.Embedding(rows), ws.EmbeddingBag(rows), ws.EmbeddingBag(rows, mode="max"):
        tables = ws.EmbeddingCollection({"seen": module})
        for model in tables, ws.unshard(tables):
            with pytest.raises(ValueError, match="per_sample_weights need mode='sum'"):
                model(packed, ends, torch.ones(2))
            with pytest.raises(TypeError, match="a dict of features by itself"):
                model({"seen": packed[None]}, None, torch.ones(2))


ELSEWHERE = """
import sys, torch
from torch._inductor import aoti_load_package, config
config.cpp.vec_isa_ok = True  # or loading compiles and runs a trial for each instruction set
sys.modules["wholestore"] = None
inputs, expected = torch.load("case.pt")
for run in torch.export.load("model.pt2").module(), aoti_load_package("compiled.pt2"):
    torch.testing.assert_close(run(*inputs), expected)
"""


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
@pytest.mark.real_gpu("it compiles for the CPU, which the usual torch shows")
def test_a_process_without_wholestore_runs_it_saved_and_compiled(comm, tmp_path):
    model = Batched(Towers(comm)).eval()
    with torch.no_grad():
        torch.save((tower_inputs(13), model(*tower_inputs(13))), tmp_path / "case.pt")
    program = export(ws.unshard(model), tower_inputs(6))
    torch.export.save(program, tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(tmp_path / "compiled.pt2"),
        inductor_configs={
            "compile_threads": 1,
            "aot_inductor.precompile_headers": False,
            "cpp.vec_isa_ok": True,
            "aot_inductor.compile_wrapper_opt_level": "O0",
        },
    )
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True)


class Scaled(ws.Embedding):
    def forward(self, input):
        return super().forward(input) * self.embedding_dim


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)
        self.head.weight, self.drop = self.words.weight, nn.Dropout(0.5)

    def forward(self, words):
        return self.head(self.drop(self.words(words))) + self.words.weight.sum()


def test_a_users_modules_ties_hooks_and_casts_carry_over(comm, tmp_path):
    torch.manual_seed(0)
    tied = ws.shard_embeddings(comm, Tied().to(comm.device), memory_type="distributed")
    tied.comm = comm
    plain = assert_same_results(comm, tied, lambda batch: (ids(False, batch),))
    if plain is not None:
        assert type(plain.words) is nn.Embedding
        assert type(plain.words.weight) is nn.Parameter
        assert plain.head.weight is plain.words.weight
        assert not plain.training
    assert tied.words.weight.requires_grad

    ws.save(tmp_path, {"keyed": table(comm, True), "small": table(comm, True, "int8")})
    opened = ws.open(comm, tmp_path, memory_type="distributed")
    assert_same_results(comm, EveryUse(opened["small"], 7), every_input(True), exported=False)
    cast = ws.Embedding(opened["keyed"]).double()
    assert_same_results(comm, cast, lambda batch: (ids(True, batch),), exported=False)
    scaled = Scaled(opened["keyed"], max_norm=2.0)
    scaled.register_forward_hook(lambda module, inputs, rows: rows + 1)
    assert_same_results(comm, scaled, lambda batch: (ids(True, batch).view(torch.uint64),))
    empty = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, [2, 3]))
    assert_same_results(comm, empty, lambda batch: (ids(True, batch),), exported=False)


@pytest.mark.backends("cpu")
@pytest.mark.real_gpu("torch is not the one that TorchRec was built for")
def test_torchrecs_module_becomes_torchrecs_own(comm):
    import torchrec

    from wholestore.integrations.torchrec import EmbeddingBagCollection

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            mean = torchrec.PoolingType.MEAN
            self.tables = EmbeddingBagCollection(
                [
                    torchrec.EmbeddingBagConfig(8, 4, "t", feature_names=["b", "a"]),
                    torchrec.EmbeddingBagConfig(8, 8, "u", feature_names=["a"], pooling=mean),
                ]
            )

        def forward(self, values, lengths):
            features = torchrec.KeyedJaggedTensor(["a", "b"], values, lengths=lengths.T.flatten())
            return self.tables(features).to_dict()

    def inputs(batch):
        lengths = offsets(2 * batch, 5 * batch).diff().view(2, batch).T.contiguous()
        return ids(False, 5 * batch), lengths

    plain = assert_same_results(comm, Model(), inputs)
    assert plain is None or type(plain.tables) is torchrec.EmbeddingBagCollection


def test_a_model_that_would_not_fit_is_refused_with_its_size(comm):
    model = ws.Embedding(ws.create_tensor(comm, "auto", "cpu", torch.float32, [2**16, 8]))

    def one_mebibyte(size):
        if size > 2**20:
            raise ws.OutOfMemoryError("this host has 1 MiB")

    with (
        mock.patch("wholestore.device.host.require_host_memory", one_mebibyte),
        pytest.raises(ws.OutOfMemoryError, match=r"2097152 bytes \(2.0 MiB\) .* serve it"),
    ):
        ws.unshard(model)
    assert (ws.unshard(model) is None) == (comm.rank > 0)


@pytest.mark.ranks(1)
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("strict", [False, True])
def test_exporting_a_table_names_the_way_out(comm, strict):
    for model in (ws.Embedding(table(comm, True)), ws.shard_embeddings(comm, Tied())):
        with pytest.raises(Exception, match=r"ws\.unshard"):
            torch.export.export(model, (ids(False, 3),), strict=strict)
        plain = ws.unshard(model)
        exported = torch.export.export(plain, (ids(False, 3),), strict=strict).module()
        assert torch.equal(exported(ids(False, 3)), plain(ids(False, 3)))
