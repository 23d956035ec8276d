"""Plain torch references for row optimizers."""

import torch

from support.values import random_ids, random_rows


def batch(rows, width, step, rank, count=25):
    """One rank's ids, with duplicates, and their gradients. Rank 1 sometimes has none."""
    count = 0 if (step, rank) == (1, 1) else count
    seed = 100 * step + rank
    return random_ids(rows, count, seed) // 2 * 2, random_rows(count, width, seed=seed)


def train(comm, embedding, optimizer, steps):
    for step in steps:
        ids, gradient = batch(*embedding.weight.shape, step, comm.rank)
        embedding(ids).backward(gradient.to(comm.device, embedding.weight.dtype))
        optimizer.step()
        optimizer.zero_grad()


def global_gradient(rows, width, step, ranks):
    """The mean over the ranks, as a sparse tensor."""
    ids, gradients = zip(*(batch(rows, width, step, rank) for rank in range(ranks)), strict=True)
    values = torch.cat(gradients) / ranks
    return torch.sparse_coo_tensor(
        torch.cat(ids)[None], values, (rows, width), check_invariants=True
    ).coalesce()


def with_sparse_optimizer(full, make_optimizer, steps, ranks):
    weight = torch.nn.Parameter(full.clone())
    optimizer = make_optimizer([weight])
    for step in range(steps):
        weight.grad = global_gradient(*full.shape, step, ranks)
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return weight.detach()


def with_a_parameter_per_row(full, make_optimizer, steps, ranks, shared_step=False):
    """A dense optimizer passes over a row without a gradient, and counts steps for each."""
    rows = [torch.nn.Parameter(row.clone()) for row in full]
    optimizer = make_optimizer(rows)
    for step in range(steps):
        gradient = global_gradient(*full.shape, step, ranks)
        for row, values in zip(gradient.indices()[0], gradient.values(), strict=True):
            rows[row].grad = values
            if shared_step:
                zeros = {name: torch.zeros_like(values) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[rows[row]] = (
                    zeros | optimizer.state[rows[row]] | {"step": torch.tensor(float(step))}
                )
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(rows).detach()


class PlainRowwiseAdagrad(torch.optim.Optimizer):
    """For one parameter a row, by FBGEMM's definition."""

    def __init__(self, rows, lr, eps=1e-10, weight_decay=0):
        super().__init__(rows, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for row in (row for row in group["params"] if row.grad is not None):
            gradient = row.grad + group["weight_decay"] * row
            total = self.state[row]["sum"] = (
                self.state[row].get("sum", 0) + gradient.square().mean()
            )
            row -= group["lr"] * gradient / (total.sqrt() + group["eps"])
