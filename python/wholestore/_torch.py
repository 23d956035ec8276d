"""The private names of torch that we read or call, so that an upgrade has few places to check.

Those that we replace are in `_torch_patches.py`.
"""

import functools
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch._library.effects import EffectType
from torch.distributed import distributed_c10d
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointPolicy

Wrapper = TypeVar("Wrapper", bound=torch.Tensor)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


# Autograd.


def with_grad_mode(
    enabled: bool,
    function: Callable[Arguments, Result],
    *arguments: Arguments.args,
    **options: Arguments.kwargs,
) -> Result:
    """Ctrl-C can stop `torch.no_grad()` after it has set the mode, or before it restores it."""
    before = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(enabled)
        return function(*arguments, **options)
    finally:
        torch._C._set_grad_enabled(before)  # a native call, before which no handler runs


def without_grad(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """In place of `@torch.no_grad()`, for a function that is no generator."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return with_grad_mode(False, function, *arguments, **options)

    return call


def backward_pass() -> int:
    """A number for the `backward` that this thread is running, or -1."""
    return torch._C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether the running `backward` has `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None], turn: int = 0) -> None:
    """Callbacks run in the order that they were queued, so a later `turn` follows all of those."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(callback if turn == 0 else lambda: after_backward(callback, turn - 1))


def accumulates(node: Any) -> bool:
    """Whether the running pass adds to the `.grad` of this node's leaf, as `backward` does."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # the leaf is an input of torch.autograd.grad
        return False


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return bool(hooks) or IN_BACKWARD_OPTIMIZERS in vars(parameter)


def once_after_accumulation(parameter: torch.Tensor, hook: Callable[[Any], None]) -> None:
    """Makes it the only hook that runs once autograd has added to the native `.grad`."""
    with torch._C.DisableTorchFunctionSubclass():
        parameter._post_accumulate_grad_hooks = OrderedDict({0: hook})


def take_native_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    with torch._C.DisableTorchFunctionSubclass():
        gradient, parameter.grad = parameter.grad, None
    return gradient


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` without the wrapper for torch.func, which costs a tenth of a small lookup."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active  # in torch.func


class _Using(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def accumulator_of(leaf: torch.Tensor) -> Any:
    """Its node, if it takes a gradient. torch's way to that needs a view of the leaf."""
    user = _Using.apply(leaf)  # type: ignore[no-untyped-call]
    return user.grad_fn and user.grad_fn.next_functions[0][0]


# Tensors and their subclasses.


def version_of(tensor: torch.Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `_base`, it also holds in inference mode and after `detach`."""
    strided = first.layout is second.layout is torch.strided and not first.is_nested
    return strided and first.untyped_storage()._cdata == second.untyped_storage()._cdata


def storage_users(tensor: torch.Tensor) -> tuple[int, int]:
    """A number for the tensor's storage, and how many tensors use that, but for a view's base."""
    storage = tensor.untyped_storage()
    own_references = 1 + (tensor._base is not None)  # `storage`, and the base
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - own_references


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """As `torch.utils.swap_tensors`, even if a graph or a weak reference holds one of them.

    No Python runs between its steps, so Ctrl-C and other threads find it whole or not begun.
    """
    steps: list[tuple[Any, ...]] = [(torch._C._swap_tensor_impl, first, second)]
    for tensor, other in (first, second), (second, first):
        steps.append((set_class, tensor, type(other)))
        steps.append((object.__setattr__, tensor, "__dict__", vars(other)))
    list(itertools.starmap(operator.call, steps))


set_class = vars(object)["__class__"].__set__  # even where a class has a property of that name


def set_data(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a tensor without memory the shape and dtype of another."""
    with torch._C.DisableTorchFunctionSubclass():
        wrapper.data = like


def wrapper_tensor(
    kind: type[Wrapper], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Wrapper:
    """A tensor without memory, all of whose operations go to the class's `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def wrapper_like(kind: type[Wrapper], view: torch.Tensor) -> Wrapper:
    """As `wrapper_tensor`, with the strides and the offset of a view."""
    layout = view.shape, view.stride(), view.storage_offset()
    return torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=view.dtype, device=view.device)


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def without_torch_function(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def operator_name(operator: Any) -> str:
    """Such as "mul_", without the overload."""
    return str(operator._opname)


def tree_leaves(tree: object) -> list[Any]:
    return _pytree.tree_leaves(tree)


def tree_map_only(kind: type[Wrapper], change: Callable[[Wrapper], object], tree: Any) -> Any:
    return _pytree.tree_map_only(kind, change, tree)


# Modules and optimizers.


def own_parameter(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """The one that is registered, even where an attribute of that name hides it."""
    return module._parameters.get(name)


parameter_dict_of = operator.attrgetter("_parameters")  # the very dict that a module uses
children_of = operator.attrgetter("_modules")  # likewise


def compiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `torch.compile` has wrapped in this module, if it is such a wrapper."""
    return module._modules.get("_orig_mod")


def has_module_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_state_hook(module: torch.nn.Module, hook: object) -> bool:
    return hook in module._state_dict_hooks.values()


def remove_state_hooks(module: torch.nn.Module, *hooks: object) -> None:
    for registered in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [
            key for key, hook in registered.items() if getattr(hook, "hook", hook) in hooks
        ]:
            del registered[key]


def layer_versions(state_dict: object) -> Any:
    """A module's state dict carries them as an attribute."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: object) -> None:
    state_dict._metadata = versions


def only_wraps(optimizer: torch.optim.Optimizer) -> bool:
    """Such as TorchRec's, which leave out `Optimizer.__init__` and step other optimizers."""
    return not hasattr(optimizer, "_optimizer_state_dict_pre_hooks")


# What `_apply_optimizer_in_backward` sets on a Parameter, before it hooks that one's accumulation.
IN_BACKWARD_OPTIMIZERS = "_in_backward_optimizers"


# What GradScaler does to gradients. It takes them, a flag to set, and the inverse of the scale.
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


# Who has called a torch function, which only the stack tells.


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_converting_module() -> bool:
    """Whether `Module.to`, or one of its kind, is what has called a torch function."""
    code = torch.nn.Module._apply.__code__
    return any(frame.f_code is code for frame in itertools.islice(_callers(), 12))


class HiddenFromConversion:
    """For `__tensor_flatten__`. `Module.to` swaps what has it, which fails after torch.compile."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, tensor: object, kind: type) -> Any:
        if tensor is not None and is_converting_module():
            raise AttributeError
        return self._method.__get__(tensor, kind)


def is_called_by_optimizer() -> bool:
    """Whether the constructor of one of torch's optimizers has called a torch function."""
    names = (f.f_code.co_qualname for f in itertools.islice(_callers(), 8) if _is_in_optim(f))
    return any(name.endswith(".__init__") for name in names)


def optimizer_adding_group() -> object:
    """The optimizer, if any, whose `add_param_group` has called a torch function."""
    for frame in itertools.islice(_callers(), 8):
        if frame.f_code.co_name == "add_param_group" and _is_in_optim(frame):
            return frame.f_locals["self"]
    return None


def _is_in_optim(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.optim.")


# The compiler, tracers and the profiler.


def is_profiling() -> bool:
    """Unlike `torch.autograd.profiler.record_function`, it costs nothing when nothing is."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def is_recording() -> bool:
    """Whether torch.jit.trace or make_fx is at work. They miss native calls."""
    if torch._C._is_tracing():
        return True
    if torch._C._len_torch_dispatch_stack() == 0:
        return False
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_making_fake() -> bool:
    """Whether the compiler has called a torch function to copy a tensor's description."""
    files = (frame.f_globals.get("__name__") for frame in itertools.islice(_callers(), 8))
    return "torch._subclasses.meta_utils" in files


def is_tracing_users_code() -> bool:
    """As opposed to the compiler's own look at a tensor. The compiler must have been imported."""
    return torch._dynamo.utils.get_current_node() is not None


def is_inside_compiler() -> bool:
    """Whether this thread is compiling a function, as opposed to running a compiled one."""
    return torch._guards.CompileContext.try_get() is not None


def break_graph_if_folding_size(reason: str) -> None:
    """For a torch function, which the compiler may have called to make a constant of a size."""
    names = {frame.f_code.co_name for frame in itertools.islice(_callers(), 7)}
    if names & {"method_size", "method_numel"}:
        raise torch._dynamo.exc.Unsupported(reason)


def run_eagerly_if_returned(traced: torch.Tensor, reason: str, undo: Callable[[], None]) -> None:
    """While users' code is traced. The compiler drops a graph with an output in that memory."""

    def check(graph: Any) -> None:
        for node in graph.graph.find_nodes(op="output")[0].all_input_nodes:
            value = node.meta.get("example_value")
            if type(value) is type(traced) and shares_storage(value, traced):
                undo()
                raise torch._dynamo.exc.Unsupported(reason)

    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    tracer.output.add_graph_finalizer(check)


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile out of its calls too. Unlike `compiler.disable`, it costs nothing."""
    return _skipped_by_compiler(function, torch._C._dynamo.eval_frame._FrameAction.SKIP)


def not_compiled_itself(function: Function) -> Function:
    """torch.compile still compiles what it calls."""
    return _skipped_by_compiler(function, torch._C._dynamo.eval_frame._FrameAction.DEFAULT)


def _skipped_by_compiler(function: Function, for_its_calls: Any) -> Function:
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, for_its_calls)
    frames.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True
    return function


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    """A compiler then neither merges, drops nor moves calls of the operator."""
    library._register_effectful_op(operator, EffectType.ORDERED)


@contextmanager
def autograd_in_operator(grad_enabled: bool) -> Iterator[None]:
    """The dispatcher turns autograd off for the body of an operator."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        if not torch.is_inference_mode_enabled():
            for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        yield


@contextmanager
def never_recomputed() -> Iterator[None]:
    """For what is traced in the block. Inductor cannot repeat an effect for a checkpoint."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    nodes = [] if mode is None else mode.tracer.graph.nodes
    before = len(nodes)
    yield
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


# GPUs and torch.distributed.


def current_raw_stream(ordinal: int) -> int:
    """A few microseconds faster than `torch.cuda.current_stream`, which every native call needs."""
    return torch._C._cuda_getCurrentRawStream(ordinal)


def gpu_is_started(ordinal: int) -> bool:
    """Whether this process has a context on that GPU, as it does after `torch.cuda.set_device`."""
    return bool(torch._C._cuda_hasPrimaryContext(ordinal))  # type: ignore[attr-defined]


def new_subgroup(
    ranks: list[int], rank: int, backends: str, store: dist.Store, name: Any, timeout: timedelta
) -> dist.ProcessGroup:
    """The inner part of `dist.new_group`, which only the group's own ranks need to call."""
    group: dist.ProcessGroup = distributed_c10d._new_process_group_helper(
        len(ranks), rank, ranks, backends, store, name, timeout=timeout
    )[0]
    if "nccl" in backends:  # ncclCommSplit would need every rank of the default group
        nccl: Any = group._get_backend(torch.device("cuda"))
        nccl.options.split_from = None
    distributed_c10d._world.pg_group_ranks[group] = {r: place for place, r in enumerate(ranks)}
    return group


def nccl_options(timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def in_one_launch(group: Any, device: torch.device, queue: Callable[[], object]) -> Any:
    """What `queue` starts on an NCCL group, as one group call. Returns the work to wait for."""
    backend: Any = group._get_backend(device) if isinstance(group, dist.ProcessGroup) else group
    backend._start_coalescing()
    try:
        queue()
    finally:
        work = backend._end_coalescing()
    return work


def joinables_of(join: Any) -> list[Any]:
    """What a `Join` was made of, or nothing if it is turned off."""
    return list(join._joinables) if join._enable else []


def divides_by_all_ranks(ddp: Any) -> bool:
    return bool(ddp._divide_by_initial_world_size)
