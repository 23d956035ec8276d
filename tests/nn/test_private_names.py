"""What the weight needs of torch's private names, so that an upgrade fails here first.

The names that only the compiler, FSDP, the checkpoint helpers or `Join` can exercise are tested
with those: in test_compiled.py, and in test_fsdp.py and test_join.py of tests/integrations.
"""

import copy
import weakref

import cloudpickle
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from wholestore import _torch, _torch_patches


class Spy(torch.Tensor):
    """Notes what `ask` says inside each torch function of that name."""

    @classmethod
    def answers(cls, name, ask):
        cls.name, cls.ask, cls.heard = name, ask, []
        return torch.nn.Parameter(torch.zeros(2).as_subclass(cls))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ == cls.name:
            cls.heard.append(cls.ask())
        return super().__torch_function__(func, types, args, kwargs)


def test_the_caller_of_a_torch_function_is_known():
    module = torch.nn.ParameterList([Spy.answers("double", _torch.is_converting_module)])
    module[0].double()
    module.double()
    assert Spy.heard == [False, True]

    parameter = Spy.answers("full_like", _torch.is_called_by_optimizer)
    torch.full_like(parameter, 1)
    torch.optim.Adagrad([parameter])
    assert Spy.heard[:2] == [False, True]


def test_a_step_is_wrapped_once_and_inside_its_hooks():
    class Own(torch.optim.Optimizer):
        def step(self):
            order.append("step")

    def sent(function):
        return cloudpickle.loads(cloudpickle.dumps(function))

    def wrap(step):
        return lambda optimizer: (order.append("before"), step(optimizer), order.append("after"))

    optimizer, order = Own([torch.ones(1)], {}), []
    optimizer.register_step_pre_hook(
        lambda *_: order.append(_torch_patches.inside_step_hooks(Own, wrap))
    )
    optimizer.register_step_post_hook(lambda *_: order.append("hook"))
    for _ in range(2):
        optimizer.step()
    assert order == 2 * [True, "before", "step", "after", "hook"]
    assert _torch_patches.inside_step_hooks(type("Sent", (), {"step": sent(Own.step)}), wrap)
    Own.step = lambda self, hidden=Own.step: hidden(self)
    assert not _torch_patches.inside_step_hooks(Own, wrap)


def test_the_one_hook_after_accumulation_takes_the_gradient():
    parameter, taken = torch.ones(2, requires_grad=True), []
    for _ in range(2):
        _torch.once_after_accumulation(
            parameter, lambda given: taken.append(_torch.take_native_gradient(given))
        )
    parameter.sum().backward()
    assert ([gradient.tolist() for gradient in taken], parameter.grad) == ([[1, 1]], None)
    assert _torch.has_gradient_hooks(parameter)


def test_tensors_that_are_held_can_be_swapped():
    first, second = torch.nn.Parameter(torch.ones(2)), torch.zeros(3)
    first.note, square, reference = "first", first.square(), weakref.ref(first)
    _torch.swap(first, second)
    square.sum().backward()
    assert (type(first), first.tolist(), reference() is first) == (torch.Tensor, [0, 0, 0], True)
    assert (second.note, second.grad.tolist()) == ("first", [2, 2])


def test_a_function_is_applied_directly_outside_torch_func():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, values: 2 * values)
        backward = staticmethod(lambda _, gradient: 2 * gradient)

    values, inside = torch.ones(1, requires_grad=True), []
    _torch.direct_apply(Double)(values).backward()
    torch.func.vmap(lambda value: inside.append(_torch.is_transforming()) or value)(values)
    assert (values.grad.item(), inside, _torch.is_transforming()) == (2, [True], False)


def test_views_share_storage_in_inference_mode_too():
    with torch.inference_mode():
        tensor = torch.ones(2, 2)
        found = [
            _torch.shares_storage(t, tensor) for t in (tensor.T, tensor + 0, tensor.to_sparse())
        ]
    assert found == [True, False, False]


def test_a_tensor_takes_anothers_shape_and_dtype():
    tensor = torch.ones(2)
    _torch.set_data(tensor, torch.ones(3, dtype=torch.float64))
    assert (tensor.shape, tensor.dtype) == ((3,), torch.float64)


def test_state_hooks_are_found_and_removed():
    module, calls = torch.nn.Linear(1, 1), []

    def hook(*_):
        calls.append(1)

    module.register_state_dict_post_hook(hook)
    module.register_load_state_dict_pre_hook(hook)
    assert _torch.has_state_hook(module, hook)
    _torch.remove_state_hooks(module, hook)
    module.load_state_dict(module.state_dict())
    assert not calls


@pytest.mark.backends("cpu")
def test_ddp_passes_over_hidden_parameters_even_if_they_are_all(comm):
    class Hiding(DistributedDataParallel):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "module":
                _torch_patches.hide_from_ddp(self, ["weight"])

    for bias in (True, False):
        wrapped = copy.deepcopy(Hiding(torch.nn.Linear(1, 1, bias)))
        wrapped(torch.full((1, 1), float(comm.rank))).backward()
        assert wrapped.module.weight.grad.item() == comm.rank
