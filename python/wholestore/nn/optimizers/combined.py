"""One torch optimizer over a dense one and one for rows."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from wholestore._torch import with_grad_mode
from wholestore.comm.job import sections_of
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.nn.optimizers.groups import Group, parameters_of
from wholestore.nn.optimizers.row_optimizer import RowOptimizer, jobs_of, step_after
from wholestore.nn.optimizers.saved_state import saved_groups, vote_on_loading
from wholestore.nn.optimizers.torch_optimizers import take_out, without_tables


class Combined(torch.optim.Optimizer):
    """Any optimizers as one, for schedulers, scalers and trainers. `step` is collective.

    Args:
        *optimizers: Their `param_groups`, in their order, are this one's. A table that one
            from `wholestore.optim` trains is taken out of the others' groups.

    Raises:
        InvalidValueError: Two of them hold one parameter.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 1))
        >>> model = ws.shard_embeddings(comm, model)
        >>> dense, rows = torch.optim.Adam(model.parameters()), ws.optim.Adam(model)
        >>> optimizer = ws.optim.Combined(dense, rows)
    """

    _steps_rows = True

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        if not optimizers or not all(isinstance(o, torch.optim.Optimizer) for o in optimizers):
            raise InvalidTypeError("Combined: pass optimizers, as in Combined(dense, rows)")
        self.optimizers: list[torch.optim.Optimizer] = [
            inner
            for optimizer in optimizers
            for inner in (optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer])
        ]
        owned = {p for rows in row_optimizers(self) for p in parameters_of(rows)}
        # For each group, the places at which it listed such tables.
        self.taken_out = [
            places
            for optimizer in self.optimizers
            for places in take_out(optimizer, () if isinstance(optimizer, RowOptimizer) else owned)
        ]
        if len(parameters := parameters_of(self)) > len(set(parameters)):
            raise InvalidValueError("Combined: two of the optimizers hold the same parameter")
        first = optimizers[0].defaults
        shared = {
            name: first[name] for name in first if all(name in o.defaults for o in optimizers)
        }
        super().__setstate__({"defaults": shared})  # as `__init__`, but for groups and state

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """Those of all the optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        """That of all the optimizers."""
        return {key: value for each in self.optimizers for key, value in each.state.items()}

    def add_param_group(self, param_group: Group) -> None:
        """Always raises `InvalidTypeError`.

        Args:
            param_group: Add it to one of the `optimizers` instead.
        """
        raise InvalidTypeError("Combined: add the group to one of its `optimizers`")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of all the optimizers.

        Args:
            set_to_none: As for torch's optimizers. Row gradients are dropped either way.
        """
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective. The rows go first, so that a refused step changes nothing.

        Args:
            closure: Computes the loss, which is returned. It is called once.
        """
        return step_after(closure, self._step)

    def _step(self) -> None:
        with self._section("step"):  # so that no save finds only the rows moved
            for rows in row_optimizers(self):
                rows.step()
            for optimizer in self.optimizers:
                if not isinstance(optimizer, RowOptimizer):
                    # torch's optimizers set the mode too, and Ctrl-C may leave it so.
                    with_grad_mode(torch.is_grad_enabled(), optimizer.step)

    def _section(self, operation: str) -> AbstractContextManager[object]:
        jobs = {job for optimizer in row_optimizers(self) for job in jobs_of(optimizer)}
        return sections_of(operation, list(jobs))

    def state_dict(self) -> dict[str, Any]:
        """In torch's layout, as of one optimizer with all the groups."""
        state: dict[int, Any] = {}
        groups, first = [], 0
        for packed in (optimizer.state_dict() for optimizer in self.optimizers):
            state |= {first + index: value for index, value in packed["state"].items()}
            own = packed["param_groups"]
            groups += [{**group, "params": [first + i for i in group["params"]]} for group in own]
            first += sum(len(group["params"]) for group in own)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Gives each optimizer its part.

        Args:
            state_dict: What `state_dict()` gave.
        """
        with self._section("load_state_dict"):
            with vote_on_loading(self):
                parts = list(zip(self.optimizers, self._divide(state_dict), strict=True))
                for optimizer, part in parts:
                    if not isinstance(optimizer, RowOptimizer):
                        optimizer.load_state_dict(part)
            for optimizer, part in parts:
                if isinstance(optimizer, RowOptimizer):
                    optimizer.load_state_dict(part)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("defaults", "optimizers", "taken_out")}

    def _divide(self, state_dict: Mapping[str, Any]) -> list[dict[str, Any]]:
        state_dict = without_tables(self.taken_out, self, state_dict)
        saved, parts = saved_groups(self, state_dict), []
        for optimizer in self.optimizers:
            groups = [saved.pop(0) for _ in optimizer.param_groups]
            indices = {str(index) for group in groups for index in group["params"]}
            state = {
                key: value for key, value in state_dict["state"].items() if str(key) in indices
            }
            parts.append({"state": state, "param_groups": groups})
        return parts


def row_optimizers(thing: object) -> list[RowOptimizer]:
    inner = thing.optimizers if isinstance(thing, Combined) else [thing]
    return [optimizer for optimizer in inner if isinstance(optimizer, RowOptimizer)]
