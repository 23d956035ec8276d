"""A lookup in a compiled graph: two operators, which run the eager lookup and its backward.

So both forms share every rule. The operators have ordered effects, since a compiler would otherwise
merge two equal lookups, drop an unused one that other ranks wait for, or change their order.
"""

import functools
import itertools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx.experimental.symbolic_shapes import guard_scalar

from wholestore import _torch
from wholestore.errors import InvalidValueError
from wholestore.nn.compiling.handles import held_by, refuse_export

# From what a handle stands for, a call's settings and its tensors: the leaf on which the graph's
# results depend, and the results.
EagerCall = Callable[[Any, Any, list[torch.Tensor]], tuple[torch.Tensor, Sequence[torch.Tensor]]]

eager_calls: dict[str, EagerCall] = {}


class TracedResult(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    tracked: bool  # whether it takes a gradient


class _OperatorCall(NamedTuple):
    """What is constant in a graph. An operator takes it as JSON."""

    kind: str
    settings: Any
    device: str
    results: list[tuple[int, str]]  # the number of dimensions and the dtype of each
    trains: bool
    weighted: list[int]  # the places of the inputs that take a gradient


class _EagerGraph(NamedTuple):
    """The autograd graph of an eager lookup, until the compiled backward asks for it."""

    leaf: Any  # its node
    roots: list[GradientEdge | None]
    weights: list[torch.Tensor]


_eager_graphs: dict[int, _EagerGraph] = {}
_tickets = itertools.count()


def look_up(
    leaf: torch.Tensor,
    handle: torch.Tensor,
    kind: str,
    settings: object,
    inputs: Sequence[torch.Tensor],
    results: Sequence[TracedResult],
    device: torch.device,
) -> tuple[torch.Tensor, ...]:
    """While a graph is traced. The results depend on `leaf`, which itself gets no gradient."""
    refuse_export()
    enabled = torch.is_grad_enabled()
    call = _OperatorCall(
        kind,
        settings,
        str(device),
        [(len(each.shape), str(each.dtype).removeprefix("torch.")) for each in results],
        enabled and leaf.requires_grad,
        [place for place, each in enumerate(inputs) if enabled and each.requires_grad],
    )
    rows: tuple[torch.Tensor, ...] = _Traced.apply((handle, call, results), leaf, *inputs)  # type: ignore[no-untyped-call]
    return rows


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: Any, leaf: torch.Tensor, *inputs: torch.Tensor) -> Any:
        handle, ctx.call, results = given
        sizes = [size for each in results for size in each.shape]
        with _torch.never_recomputed():
            *rows, ticket = _look_up(
                handle, json.dumps(ctx.call, default=guard_scalar), inputs, sizes
            )
        ctx.save_for_backward(ticket, *(inputs[place] for place in ctx.call.weighted))
        ctx.set_materialize_grads(False)  # zeros would give a row optimizer's momentum a step
        ctx.mark_non_differentiable(
            *(r for r, its in zip(rows, results, strict=True) if not its.tracked)
        )
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ticket, *weights = ctx.saved_tensors
        used = [place for place, gradient in enumerate(gradients) if gradient is not None]
        _, *made = _backward(ticket, used, [gradients[place] for place in used], weights)
        of_inputs = dict(zip(ctx.call.weighted, made, strict=True))
        return None, None, *map(of_inputs.get, range(len(ctx.needs_input_grad) - 2))


@functools.lru_cache(1024)
def _parsed(text: str) -> _OperatorCall:
    return _OperatorCall(*json.loads(text))


def _run(handle: torch.Tensor, text: str, inputs: list[torch.Tensor], _: object) -> Any:
    call = _parsed(text)
    tracked = call.trains or bool(call.weighted)
    with _torch.autograd_in_operator(tracked):
        inputs = [each.detach() if each.requires_grad else each for each in inputs]
        for place in call.weighted:  # a copy, since the graph may use that memory again
            inputs[place] = inputs[place].clone().requires_grad_()
        leaf, results = eager_calls[call.kind](held_by(handle), call.settings, inputs)
        ticket = np.array([number := next(_tickets)])
        if tracked:
            _eager_graphs[number] = _EagerGraph(
                _torch.accumulator_of(leaf) if call.trains else None,
                [get_gradient_edge(each) if each.requires_grad else None for each in results],
                [inputs[place] for place in call.weighted],
            )
            weakref.finalize(ticket, _eager_graphs.pop, number)  # with the graph's saved tensors
    # The graph takes each result for contiguous memory of its own.
    rows = [
        each.detach().to(getattr(torch, dtype), copy=len(results) > 1).contiguous()
        for each, (_, dtype) in zip(results, call.results, strict=True)
    ]
    return [*rows, torch.from_numpy(ticket)]


def _run_backward(
    ticket: torch.Tensor, used: list[int], gradients: list[torch.Tensor], _: object
) -> Any:
    if (graph := _eager_graphs.get(int(ticket))) is None:
        raise InvalidValueError(
            "backward: a hook has replaced the saved tensors of a compiled lookup; leave those on "
            "the CPU as they are, or look up outside the compiled code"
        )
    # Copies, since the step reads them and the graph may use that memory again.
    given = zip(map(graph.roots.__getitem__, used), gradients, strict=True)
    pairs = [(root, gradient.clone()) for root, gradient in given if root is not None]
    trains = graph.leaf is not None and _torch.accumulates(graph.leaf)
    if pairs and (trains or graph.weights):
        with _torch.autograd_in_operator(False):
            torch.autograd.backward(
                [root for root, _ in pairs],
                [gradient for _, gradient in pairs],
                retain_graph=_torch.keeps_graph(),
                inputs=None if trains else graph.weights,
            )
    made = [torch.zeros_like(w) if w.grad is None else w.grad for w in graph.weights]
    for weights in graph.weights:
        weights.grad = None
    return [torch.empty(0, device="cpu"), *(each.contiguous() for each in made)]


def _traced_results(handle: torch.Tensor, text: str, _: object, sizes: list[int]) -> Any:
    call, remaining = _parsed(text), iter(sizes)
    rows = [
        torch.empty(
            list(itertools.islice(remaining, dims)), dtype=getattr(torch, dtype), device=call.device
        )
        for dims, dtype in call.results
    ]
    return [*rows, torch.empty(1, dtype=torch.int64, device="cpu")]


def _traced_gradients(ticket: object, used: object, gradients: object, weights: Any) -> Any:
    return [torch.empty(0, device="cpu"), *(each.new_empty(each.shape) for each in weights)]


_library = torch.library.Library("wholestore", "DEF")


def _define(name: str, arguments: str, run: Callable[..., Any], trace: Callable[..., Any]) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor[]", tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(name, _torch.never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"wholestore::{name}", trace, lib=_library)
    _torch.keep_in_order(_library, f"wholestore::{name}")
    return getattr(torch.ops.wholestore, name).default


_look_up = _define(
    "look_up", "Tensor handle, str call, Tensor[] inputs, SymInt[] sizes", _run, _traced_results
)
_backward = _define(
    "look_up_backward",
    "Tensor ticket, int[] used, Tensor[] gradients, Tensor[] weights",
    _run_backward,
    _traced_gradients,
)
