"""Python's operators, for tensors that may refuse them.

torch's own turn any TypeError into `NotImplemented`. That hides the message, and Python then runs a
refused `rows *= 2` as `rows = rows * 2`, which changes no table.
"""

from collections.abc import Callable
from typing import Any

import torch


def _in_place(name: str) -> Any:
    return lambda self, other: getattr(self, name)(other)


def _binary(name: str, function: Callable[[Any, Any], Any]) -> Any:
    """torch's, and then the function, which raises what that has swallowed."""

    def operator(self: torch.Tensor, other: object) -> Any:
        result = getattr(torch.Tensor, name)(self, other)
        if result is NotImplemented and isinstance(other, torch.Tensor | int | float):
            return function(other, self) if name.startswith("__r") else function(self, other)
        return result

    return operator


class InPlace(torch.Tensor):
    __iadd__, __isub__, __imul__ = map(_in_place, ("add_", "sub_", "mul_"))
    __itruediv__, __ipow__, __imod__ = map(_in_place, ("div_", "pow_", "remainder_"))
    __ifloordiv__ = _in_place("floor_divide_")


class Arithmetic(InPlace):
    """For what may be keyed, and so cannot be read whole."""

    __add__, __radd__ = (_binary(name, torch.add) for name in ("__add__", "__radd__"))
    __sub__, __rsub__ = (_binary(name, torch.sub) for name in ("__sub__", "__rsub__"))
    __mul__, __rmul__ = (_binary(name, torch.mul) for name in ("__mul__", "__rmul__"))
    __truediv__, __rtruediv__ = (_binary(n, torch.div) for n in ("__truediv__", "__rtruediv__"))
    __matmul__, __rmatmul__ = (_binary(n, torch.matmul) for n in ("__matmul__", "__rmatmul__"))
    __pow__, __rpow__ = (_binary(name, torch.pow) for name in ("__pow__", "__rpow__"))
