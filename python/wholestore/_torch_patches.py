"""Where torch has no hook for what we need, so that we wrap or replace one of its functions.

These rest on how torch works inside, and so are the first thing to check after an upgrade.
"""

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, cast

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data._utils import signal_handling

from wholestore._torch import Function, is_profiling, tree_map_only


def with_hooks_if_any(step: Function) -> Function:
    """For an optimizer's `step`, in place of torch's wrapper, which takes a fifth of a small step.

    That still runs under a profiler, and for any hook but wholestore's, which skip its optimizers.
    """
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def call(optimizer: torch.optim.Optimizer, *arguments: Any, **options: Any) -> Any:
        watched = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        for hook in (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()):
            watched |= not str(getattr(hook, "__module__", "")).startswith("wholestore.")
        return (wrapped if watched or is_profiling() else step)(optimizer, *arguments, **options)

    vars(call)["hooked"] = True
    return cast(Function, call)


_AROUND_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def inside_step_hooks(kind: type, wrap: Callable[[Any], Any]) -> bool:
    """Wraps what torch calls between the step hooks of a class of optimizer, once and for all.

    Unlike a hook, the wrapper also sees a step that raises. A hook that calls this affects the step
    that is running. False if a decorator hides torch's own wrapper, which holds the step.
    """
    found = False
    for step in (vars(each).get("step") for each in kind.__mro__):
        while step is not None:
            if getattr(step, "__code__", None) == _AROUND_STEP:  # a pickled class has a copy
                (cell,), found = step.__closure__, True
                if getattr(cell.cell_contents, "wrapped_by", None) is not wrap:
                    (wrapper := wrap(cell.cell_contents)).wrapped_by = wrap
                    cell.cell_contents = wrapper
            step = getattr(step, "__wrapped__", None)
    return found


def hide_from_ddp(ddp: Any, names: list[str]) -> None:
    """While DDP is being made. A spare parameter stands in where it would miss them."""
    at_root = [f".{name}" for name in names]  # as it spells the model's own
    ddp.parameters_to_ignore.update(names, at_root)
    # Bound methods, which a deep copy binds anew. torch has renamed the first.
    for name in ("_build_params_for_reducer", "_build_parameters_for_reducer"):
        if hasattr(ddp, name):
            setattr(ddp, name, MethodType(functools.partial(_list_with_spare, name), ddp))


def _list_with_spare(name: str, ddp: Any) -> tuple[list[torch.Tensor], list[bool]]:
    """Its reducer needs a parameter, and starts only when some parameter gets a gradient."""
    parameters, sparse = getattr(type(ddp), name)(ddp)
    if parameters and not ddp.find_unused_parameters:
        return parameters, sparse
    ddp._spare = torch.zeros((), device=ddp.device, requires_grad=True)
    ddp._build_debug_param_to_name_mapping = lambda _: {}
    if parameters:  # of which a rank may use none
        ddp._run_ddp_forward = MethodType(_forward_with_spare, ddp)
    return [*parameters, ddp._spare], [*sparse, False]


def _forward_with_spare(ddp: Any, *inputs: Any, **options: Any) -> Any:
    def with_spare(output: torch.Tensor) -> torch.Tensor:
        tracked = output.grad_fn is not None and output.layout is torch.strided
        return output + ddp._spare.to(output) if tracked else output

    outputs = type(ddp)._run_ddp_forward(ddp, *inputs, **options)
    return tree_map_only(torch.Tensor, with_spare, outputs)


def around_join(join: Any, ddp: Any, count: Any, hook: Any, reduce: Any) -> Callable[[], None]:
    """Wraps three things that a rank without batches does, until the result is called.

    Each wrapper gets torch's function: the one that counts the ranks that have batches, DDP's hook
    for an iteration, and that hook's all-reduce of the gradients.
    """
    places = {
        "_get_num_nonjoined_procs": (join, count),
        "main_hook": (join._join_hooks[0], hook),
        "_match_all_reduce_for_bwd_pass": (ddp, reduce),
    }
    for name, (owner, wrapper) in places.items():
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def undo() -> None:
        for name, (owner, _) in places.items():
            delattr(owner, name)

    return undo


def trace_sizes_of(kind: type) -> None:
    """The compiler then asks such a tensor for its size, which it would otherwise have noted."""
    variable = torch._dynamo.variables.TensorVariable
    torchs = variable.specialize

    def specialize(value: torch.Tensor) -> Any:
        known = torchs(value)
        return {**known, "_size": None} if isinstance(value, kind) else known

    variable.specialize = staticmethod(specialize)  # type: ignore[method-assign]


def around_loader_workers_handlers(wrapper: Callable[[Callable[[], None]], None]) -> None:
    """As a DataLoader's worker starts, `wrapper` gets the call that sets its signal handlers."""
    module: Any = signal_handling
    torchs = module._set_worker_signal_handlers
    module._set_worker_signal_handlers = functools.partial(wrapper, torchs)


def around_fsdps_grouping(wrapper: Callable[[list[Any], torch.dtype | None], list[Any]]) -> None:
    """`wrapper` gets the parameters of `fully_shard` and their `param_dtype`, and leaves some."""

    def group(torchs: Any, state: Any, parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
        return torchs(state, wrapper(parameters, state._mp_policy.param_dtype), *args, **kwargs)

    module = "torch.distributed.fsdp._fully_shard._fully_shard"
    _wrap_once_imported(module, "_init_param_group", group)


def around_making_state_to_load(wrapper: Callable[[Any, torch.optim.Optimizer], None]) -> None:
    """`wrapper` gets the function with which `get_state_dict` gives an optimizer its state."""
    _wrap_once_imported("torch.distributed.checkpoint.state_dict", "_init_optim_state", wrapper)


def _wrap_once_imported(name: str, function: str, wrapper: Callable[..., Any]) -> None:
    def wrap(module: ModuleType) -> None:
        setattr(module, function, functools.partial(wrapper, getattr(module, function)))

    if name in sys.modules:
        wrap(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, wrap))


class _AfterImport:
    """An import hook, for modules that take most of a second and that few programs need."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == self._name and importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec or None

    def _run(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        self._callback(module)
