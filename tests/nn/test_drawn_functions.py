"""torch's overridable functions on a table and on its gradient: torch's outcome, or our error."""

import random
import warnings

import pytest
import torch
from torch.overrides import get_overridable_functions, resolve_name

import wholestore as ws
from support.values import random_rows
from wholestore.nn.weights import function_names

FULL, OTHER, IDS = random_rows(6, 6), random_rows(6, 6, seed=1), torch.tensor([4, 0, 4, 1, 2, 5])

ARGUMENTS = [
    lambda x: (x,),
    lambda x: (x, OTHER.clone()),
    lambda x: (OTHER.clone(), x),
    lambda x: (x, 1),
    lambda x: (x, 0.5),
    lambda x: (x, 0, 1),
    lambda x: (x, (3, 12)),
    lambda x: (x, IDS),
    lambda x: (IDS, x),
    lambda x: (x, 0, IDS),
    lambda x: (x, OTHER > 0, 2.0),
    lambda x: (x, OTHER.clone(), OTHER.clone()),
    lambda x: (x, 0, IDS, OTHER.clone()),
    lambda x: ([x, OTHER.clone()],),
]

# Their results are not a matter of values: addresses, text, or memory that was never set.
UNCOMPARED = ("empty", "storage", "data_ptr", "repr", "format", "dir__", "hash__", "_cdata")
# With such arguments plain torch may end the process, or they need more than a tensor.
UNCALLED = ("quant", "fbgemm", "mkldnn", "cudnn", "miopen", "lu_", "ldl", "pool", "conv", "rnn")
UNCALLED += ("lstm", "gru", "batch_norm", "ctc", "orgqr", "ormqr", "eig", "sparse_", "stft", "cuda")


def functions():
    found = {resolve_name(f) or "": f for fs in get_overridable_functions().values() for f in fs}
    left_out = (*UNCOMPARED, *UNCALLED, "__set__", "__delete__")
    return sorted(pair for pair in found.items() if not any(s in pair[0] for s in left_out))


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().clone()
    return [*map(plain, value)] if isinstance(value, tuple | list) else value


def outcome(module, function, arguments, target):
    """The result, and then the rows and their gradient, after a write through the result too."""
    weight = module.weight
    weight.grad = None
    weight.data.copy_(FULL)
    weight.requires_grad_(True)
    module(IDS[:3]).square().sum().backward()
    torch.manual_seed(0)
    given = {"weight": weight, "data": weight.data, "grad": weight.grad}[target]
    result = function(*arguments(given))
    seen = plain(result)
    if isinstance(result, torch.Tensor) and result.is_floating_point():
        if result.requires_grad:
            result.to_dense().nan_to_num().sum().backward()
        elif result.layout is torch.strided:
            result.mul_(2)
    return seen, plain(weight), plain(weight.grad)


@pytest.mark.ranks(1, 2)
@pytest.mark.backends("cpu")
def test_a_function_gives_torchs_outcome_or_our_error(comm):
    draw, compared, faults = random.Random(0), 0, []
    ours = ws.Embedding.from_pretrained(FULL)
    listed = set().union(*(v for v in vars(function_names).values() if isinstance(v, frozenset)))
    for name, function in functions():
        is_listed = function_names.name_of(function) in listed
        if draw.random() > (1 if is_listed else 0.3) / comm.size**3:
            continue
        target = draw.choice(["weight", "data", "grad"])
        for arguments in draw.sample(ARGUMENTS, len(ARGUMENTS)):
            with warnings.catch_warnings(action="ignore"):
                try:
                    function(*arguments(FULL.clone()))  # which is quicker to fail
                    theirs = torch.nn.Embedding.from_pretrained(FULL.clone())
                    expected = outcome(theirs, function, arguments, target)
                except Exception:
                    continue
                try:
                    found = outcome(ours, function, arguments, target)
                    if isinstance(expected[0], torch.Tensor | list | int | float):
                        torch.testing.assert_close(found[0], expected[0], equal_nan=True)
                    torch.testing.assert_close(found[1:], expected[1:], equal_nan=True)
                    compared += 1
                except ws.WholeStoreError:
                    pass
                except Exception as error:
                    faults.append(
                        f"{name} of {target}, {ARGUMENTS.index(arguments)}: {error!r:.150}"
                    )
            break
    assert not faults, "\n".join(faults)
    assert compared > 350 / comm.size**3
