"""Whatever `save` accepts, `load` gives back unchanged, and to the rank that saved it."""

import enum
import pickle
import random
import struct
import types
from collections import Counter, OrderedDict, defaultdict, namedtuple
from unittest import mock

import numpy as np
import pytest
import torch

import wholestore as ws
from support.chains import save_uncompacted
from support.values import ALL_DTYPES, assert_same, bits, everything, random_bits, random_rows
from wholestore.apps.cli.main import main
from wholestore.persist.stored.manifest import Manifest

NUMPY_DTYPES = [*"?bhilqBHILQefdgFDG", ">f4", ">i8", ">c8", "M8[ms]", "m8[D]", "S3", "V5"]
TEXTS = [
    "",
    "é\0",
    "\ud83d",
    "\ud83d\ude00",
    "😀",
    "__metadata__",
    "__checksums__",
    "a.0",
    "a" * 300,
]
SHAPES = [(), (0,), (3,), (2, 0), (2, 3), (1, 2, 2)]


def draw_key(draw):
    """Anything that can be hashed."""
    number = struct.unpack("d", draw.randbytes(8))[0]
    dtype = np.dtype(draw.choice(NUMPY_DTYPES[:-8]))
    nan = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
    return draw.choice(
        [
            draw.choice([None, True, False, 0, -1, 2**63, -(2**64), 2**128 + 1, -(10**5000)]),
            draw.choice([number, -0.0, 5e-324, float("inf"), float("-inf"), float("nan"), nan]),
            draw.choice(TEXTS),
            draw.choice([draw.randbytes(3), b"", complex(number, -0.0), torch.__version__]),
            np.frombuffer(draw.randbytes(dtype.itemsize), np.uint8).__and__(1).view(dtype)[0],
            draw.choice([np.str_("a\0"), np.str_(""), np.bytes_(b"\0"), np.datetime64("2020-02")]),
            draw.choice([(), (1, ("a", 2.5)), frozenset({1, "b"}), torch.Size([2, 0])]),
        ]
    )


def numpy_array(dtype, shape, draw):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(draw.randbytes(size), dtype).reshape(shape).T


def draw_value(draw, depth):
    def items():
        return [draw_value(draw, depth - 1) for _ in range(draw.randrange(4))]

    def pairs():
        return {draw_key(draw): item for item in items()}

    shape = draw.choice(SHAPES)
    leaves = [
        lambda: draw_key(draw),
        lambda: draw_key(draw),
        lambda: bytearray(draw.randbytes(2)),
        lambda: numpy_array(draw.choice(NUMPY_DTYPES), shape, draw),
        lambda: torch.arange(float(np.prod(shape))).view(shape).transpose(0, -1),
        lambda: torch.nn.Parameter(torch.ones(shape), draw.random() < 0.5),
        lambda: torch.ones(shape, requires_grad=True),
        lambda: {draw_key(draw) for _ in range(3)},
    ]
    containers = [
        items,
        pairs,
        lambda: tuple(items()),
        lambda: OrderedDict(pairs()),
        lambda: Counter(pairs()),
        lambda: defaultdict(draw.choice([None, list, int]), pairs()),
    ]
    return draw.choice(leaves + containers * 2 * (depth > 0))()


def described(value):
    """Equal only for values of the same types, order and bits."""
    if isinstance(value, torch.Tensor):
        raw = bits(value.detach().reshape(-1).contiguous()).tolist() if value.numel() else None
        details = value.dtype, value.shape, value.requires_grad, raw
    elif isinstance(value, np.ndarray):
        whole = np.ascontiguousarray(value.view(f"V{value.itemsize}"))
        details = value.dtype, value.shape, whole.tobytes()
    elif isinstance(value, dict):
        details = getattr(value, "default_factory", None), described(list(value.items()))
    elif isinstance(value, list | tuple):
        details = [described(item) for item in value]
    elif isinstance(value, set | frozenset):
        details = sorted(str(described(item)) for item in value)
    else:
        details = pickle.dumps(value)
    return type(value), details


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_drawn_values_come_back_as_they_were(comm, tmp_path):
    """Every other one differs by rank."""
    values = {
        f"{TEXTS[seed % 3]}{seed}": draw_value(random.Random(seed + seed % 2 * 999 * comm.rank), 4)
        for seed in range(200)
    }
    ws.save(tmp_path, values)
    for loaded in (ws.load(tmp_path), ws.open(comm, tmp_path)):
        assert list(loaded) == list(values)
        for name, value in values.items():
            assert described(loaded[name]) == described(value), ascii(name)
    assert main(["inspect", str(tmp_path)]) == 0


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_and_arrays_of_every_dtype_and_shape(comm, tmp_path):
    values = {"text": np.array([["é", "\ud83d"], ["", "abc"]]).T}
    for dtype in ALL_DTYPES:
        whole = random_bits((4, 3), dtype)
        values[str(dtype)] = [whole, whole[:0], whole[1, 2], whole[:, :0], whole.T, whole[:, 1]]
    for dtype in NUMPY_DTYPES:
        values[dtype] = [numpy_array(dtype, shape, random.Random(0)) for shape in SHAPES]
    ws.save(tmp_path, values)
    loaded = ws.load(tmp_path)
    for name, value in values.items():
        for found, saved in zip(loaded[name], value, strict=True):
            if isinstance(saved, torch.Tensor):  # torch cannot copy every dtype
                assert found.dtype == saved.dtype
                plain = {1: torch.uint8, 2: torch.int16}.get(saved.itemsize, saved.dtype)
                found, saved = found.view(plain), saved.view(plain)
            assert described(found) == described(saved), name


def nested(wrap, depth):
    value = torch.ones(1)
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.backends("cpu")
def test_what_would_not_come_back_is_refused_before_anything_is_replaced(comm, tmp_path):
    wraps = [lambda v: {"a": v}, lambda v: [v], lambda v: (v,)]
    deepest = {str(index): nested(wrap, 100) for index, wrap in enumerate(wraps)}
    ws.save(tmp_path, deepest | {"own": nested(wraps[0], 99) | {"rank": comm.rank}})
    (cycle := []).append(cycle)
    bases = (str, int, float, bytes, list, set, dict, OrderedDict)
    for text, values in {
        "nested more than 100 deep": [cycle, *(nested(wrap, 101) for wrap in wraps)],
        "would load as a plain": [
            *(type("Mine", (base,), {})() for base in bases),
            type("Mine", (np.float32,), {})(1),
            namedtuple("Pair", "a b")(1, 2),
            {enum.IntEnum("Mode", "A").A: 1},
            types.MappingProxyType({}),
            np.ma.array([1, 2]),
        ],
        "cannot be saved": [
            defaultdict(lambda: 1),
            np.array([None]),
            np.zeros(2, "i4,f4"),
            np.zeros(2, "i4,f4")[0],
        ],
    }.items():
        for value in values:
            with pytest.raises(ws.WholeStoreError, match=f"rank 1: it.*{text}"):
                ws.save(tmp_path, {"it": value if comm.rank else 0})
    with pytest.raises(ws.InvalidValueError, match="surrogates"):
        ws.save(tmp_path, {"\ud83d\ude00": 1})
    unreadable = mock.patch.object(Manifest, "text", return_value="[]")
    with unreadable, pytest.raises(ws.InvalidValueError):
        ws.save(tmp_path, {})
    assert ws.load(tmp_path, {"0": deepest["0"]}).keys() == {*deepest, "own"}


class Position:
    """Like a user's data loader."""

    def __init__(self, at):
        self.state = {"at": at, "order": torch.arange(at)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def things_of(comm, seed):
    torch.manual_seed(seed + comm.rank)
    norm = torch.nn.BatchNorm1d(2).to(comm.device)
    norm(torch.rand(4, 2).to(comm.device)).square().sum().backward()
    (adam := torch.optim.Adam(norm.parameters(), lr=1 + comm.rank + seed)).step()
    return {
        "norm": norm,
        "adam": adam,
        "weights": norm.state_dict(),
        "noise": torch.rand(3).to(comm.device),
        "noise@1": torch.full((2,), seed),
        "loader": Position(seed + comm.rank),
        "mixed": {"table": ws.from_tensor(comm, random_rows(9, 2, seed=seed)), "rank": comm.rank},
        "only": "first" if comm.rank == 0 else None,
        "step": 7,
    }


@pytest.mark.parametrize("options", [{"incremental": False}, {"wait": False}], ids=str)
def test_what_differs_by_rank_comes_back_to_its_rank(comm, tmp_path, options):
    for seed in (3, 1):
        save_uncompacted(tmp_path, saved := things_of(comm, seed), **options)
    values = ws.load(tmp_path, loaded := things_of(comm, 5))
    assert_same(loaded["noise"], saved["noise"])
    assert loaded["noise@1"].tolist() == [1, 1]
    assert described(loaded["loader"].state) == described(saved["loader"].state)
    assert (values["only"], values["mixed"]["rank"]) == (saved["only"], comm.rank)
    assert_same(everything(loaded["mixed"]["table"]), random_rows(9, 2, seed=1))
    torch.manual_seed(1)
    torch.testing.assert_close(loaded["norm"].running_mean.cpu(), torch.rand(4, 2).mean(0) / 10)
    assert loaded["adam"].param_groups[0]["lr"] == 2


@pytest.mark.backends("cpu")
def test_on_another_number_of_ranks_the_rest_loads(comm, tmp_path):
    ws.save(tmp_path, things_of(comm, 1))
    alone = comm.split(comm.rank)
    things = things_of(alone, 5)
    for name in ("noise", "loader"):
        with pytest.raises(KeyError, match=f"'{name}' differed between the 2 ranks"):
            ws.load(tmp_path, {"noise@1": things["noise@1"], name: things.pop(name)}, comm=alone)
    assert things["noise@1"].tolist() == [5, 5]
    values, opened = ws.load(tmp_path, things, comm=alone), ws.open(alone, tmp_path)
    assert list(values) == ["weights", "noise@1", "step"]
    for table in (things["mixed"]["table"], opened["mixed.table"]):
        assert_same(everything(table), random_rows(9, 2, seed=1))
    for found in (values, opened, pickle.loads(pickle.dumps(values))):
        with pytest.raises(ws.WholeStoreError, match=r"'noise' differed.*a job of 1 cannot"):
            found["noise"]
        with pytest.raises(KeyError, match=r"^'never'$"):
            found["never"]


@pytest.mark.backends("cpu")
def test_rank_zeros_copy_loads_on_any_number_of_ranks(comm, tmp_path):
    def weights(rank):
        return {"weight": torch.ones(2), "running_mean": torch.full((2,), rank + 1.0)}

    ws.save(tmp_path, {"best": weights(comm.rank), "loss": comm.rank + 0.5})
    for ranks in (comm, comm.split(comm.rank)):
        best = weights(7)
        assert ws.load(tmp_path, {"best": best}, comm=ranks, by_rank=False)["loss"] == 0.5
        torch.testing.assert_close(best, weights(0))


@pytest.mark.backends("cpu")
@pytest.mark.ranks(1)
def test_a_tensor_is_filled_only_where_the_cast_at_worst_rounds(comm, tmp_path):
    ws.save(tmp_path, {"floats": torch.tensor([1.5]).double(), "ints": torch.tensor([300]).short()})
    for name, dtype in (("floats", torch.int64), ("ints", torch.int8), ("ints", torch.uint16)):
        with pytest.raises(ValueError, match=f"cannot fill .1. of {dtype}"):
            ws.load(tmp_path, {name: torch.zeros(1, dtype=dtype)})
    filled = {"floats": torch.zeros(1).half(), "ints": torch.zeros(1).long()}
    ws.load(tmp_path, filled)
    assert [tensor.item() for tensor in filled.values()] == [1.5, 300]
