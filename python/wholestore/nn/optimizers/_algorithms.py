"""The optimizers. On the rows that a step touches, each does what torch's of that name does.

The module's name begins with an underscore since class-resolver, which PyKEEN uses, otherwise
registers these classes under their bare names, finds two called Adam, and fails to import.
"""

import torch

from wholestore.bindings.constants import Rule
from wholestore.nn.optimizers.row_optimizer import Embeddings, Group, RowOptimizer, StateTable
from wholestore.nn.optimizers.rule import UpdateRule


class SGD(RowOptimizer):
    """`torch.optim.SGD` on the touched rows. Making it and `step` are collective.

    Args:
        params: Embeddings, a module that holds some, or groups whose "params" are either.
        lr: The learning rate.
        momentum: The share of its velocity that a row keeps each time it is touched.
        weight_decay: That much of a touched row is added to its gradient.
        reduce: "mean" averages gradients over the ranks as DDP does, and "sum" adds them.

    Raises:
        InvalidValueError: A setting is out of range, or there is no embedding to train.
    """

    def __init__(
        self,
        params: Embeddings,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        reduce: str = "mean",
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, reduce=reduce)

    def _state_tables(self, group: Group) -> dict[str, StateTable]:
        return {"momentum_buffer": StateTable()} if group["momentum"] else {}

    @classmethod
    def _rule(cls, group: Group) -> UpdateRule:
        rule = UpdateRule(Rule.SGD, group["lr"], weight_decay=group["weight_decay"])
        if not group["momentum"]:
            return rule
        return rule._replace(kind=Rule.MOMENTUM, beta1=group["momentum"], mean="momentum_buffer")


class Adagrad(RowOptimizer):
    """`torch.optim.Adagrad` on the touched rows. Making it and `step` are collective.

    Args:
        params: Embeddings, a module that holds some, or groups whose "params" are either.
        lr: The learning rate.
        lr_decay: Step n has the rate `lr / (1 + (n - 1) * lr_decay)`.
        weight_decay: That much of a touched row is added to its gradient.
        initial_accumulator_value: Where the sums of squares start.
        eps: Added to the root that divides the gradient.
        reduce: "mean" averages gradients over the ranks as DDP does, and "sum" adds them.

    Raises:
        InvalidValueError: A setting is out of range, or there is no embedding to train.
    """

    _kind = Rule.ADAGRAD

    def __init__(
        self,
        params: Embeddings,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        reduce: str = "mean",
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            reduce=reduce,
        )

    def _state_tables(self, group: Group) -> dict[str, StateTable]:
        per_element = self._kind == Rule.ADAGRAD
        return {"sum": StateTable(per_element, initial=group["initial_accumulator_value"])}

    @classmethod
    def _rule(cls, group: Group) -> UpdateRule:
        rate, decay = group["lr"], group["lr_decay"]
        return UpdateRule(
            cls._kind, rate, decay, group["weight_decay"], group["eps"], squares="sum"
        )


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for a row, of its gradients' mean squares.

    It raises what `Adagrad` does, and is collective as that is.

    Args:
        params, lr, lr_decay, weight_decay, initial_accumulator_value, eps: As for `Adagrad`.
        reduce: As for `Adagrad`.
    """

    _kind = Rule.ROWWISE_ADAGRAD


class RMSprop(RowOptimizer):
    """`torch.optim.RMSprop` on the touched rows. Making it and `step` are collective.

    Args:
        params: Embeddings, a module that holds some, or groups whose "params" are either.
        lr: The learning rate.
        alpha: The share that the average of squares keeps.
        eps: Added to the root that divides the gradient.
        weight_decay: That much of a touched row is added to its gradient.
        reduce: "mean" averages gradients over the ranks as DDP does, and "sum" adds them.

    Raises:
        InvalidValueError: A setting is out of range, or there is no embedding to train.
    """

    def __init__(
        self,
        params: Embeddings,
        lr: float = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        reduce: str = "mean",
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, reduce=reduce
        )

    def _state_tables(self, group: Group) -> dict[str, StateTable]:
        return {"square_avg": StateTable()}

    @classmethod
    def _rule(cls, group: Group) -> UpdateRule:
        return UpdateRule(
            Rule.RMSPROP,
            group["lr"],
            weight_decay=group["weight_decay"],
            epsilon=group["eps"],
            beta2=group["alpha"],
            squares="square_avg",
        )


class Adam(RowOptimizer):
    """`torch.optim.SparseAdam`. Making it and `step` are collective.

    Args:
        params: Embeddings, a module that holds some, or groups whose "params" are either.
        lr: The learning rate.
        betas: The shares that the averages of gradients, and of their squares, keep.
        eps: Added to the root that divides the gradient.
        weight_decay: That much of a touched row is added to its gradient.
            By default it is 0, and 0.01 for AdamW.
        per_row_step: Each row counts its own steps, for the correction of the bias.
        reduce: "mean" averages gradients over the ranks as DDP does, and "sum" adds them.

    Raises:
        InvalidValueError: A setting is out of range, or there is no embedding to train.

    Example:
        >>> items = ws.create_embedding(comm, "auto", "cpu", torch.float32, [1000, 16])
        >>> optimizer = ws.optim.Adam(items, lr=0.01)
        >>> items([7]).sum().backward()
        >>> optimizer.step()
    """

    _decoupled = False

    def __init__(
        self,
        params: Embeddings,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        per_row_step: bool = False,
        reduce: str = "mean",
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=0.01 * self._decoupled if weight_decay is None else weight_decay,
            per_row_step=per_row_step,
            reduce=reduce,
        )

    def _state_tables(self, group: Group) -> dict[str, StateTable]:
        counts = {"row_step": StateTable(False, torch.int32)} if group["per_row_step"] else {}
        return {"exp_avg": StateTable(), "exp_avg_sq": StateTable(), **counts}

    @classmethod
    def _rule(cls, group: Group) -> UpdateRule:
        beta1, beta2 = group["betas"]
        return UpdateRule(
            Rule.ADAM,
            group["lr"],
            weight_decay=group["weight_decay"],
            epsilon=group["eps"],
            beta1=beta1,
            beta2=beta2,
            decoupled=cls._decoupled,
            mean="exp_avg",
            squares="exp_avg_sq",
            row_steps="row_step" if group["per_row_step"] else None,
        )


class AdamW(Adam):
    """Adam whose weight decay shrinks a touched row directly.

    It raises what `Adam` does, and is collective as that is.

    Args:
        weight_decay: A touched row shrinks by this times `lr`; by default 0.01.
        params, lr, betas, eps, per_row_step, reduce: As for `Adam`.
    """

    _decoupled = True
