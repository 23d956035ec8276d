"""WholeGraph's behaviour in plain NumPy, and shorthands for its API."""

from pathlib import Path

import numpy as np
import torch

from wholestore.compat import wholegraph as wgth

STATES = {"sgd": [], "adam": ["m", "v", "beta12t"], "adagrad": ["state_sum"], "rmsprop": ["v"]}


def numbered(rows, columns, dtype=torch.float32):
    return torch.arange(rows * columns).view(rows, columns).to(dtype)


def fill(tensor, full):
    local, first = tensor.get_local_tensor()
    local.copy_(full[first : first + len(local)])
    tensor.get_comm().barrier()
    return tensor


def tensor_of(full, place=("distributed", "cpu"), strides=None, partition=None):
    world = wgth.get_global_communicator()
    made = wgth.create_wholememory_tensor(world, *place, full.shape, full.dtype, strides, partition)
    return fill(made, full)


def embedding_of(full, place=("distributed", "cpu"), **options):
    world = wgth.get_global_communicator()
    embedding = wgth.create_embedding(world, *place, full.dtype, full.shape, **options)
    fill(embedding.get_embedding_tensor(), full)
    return embedding


def rows_of(table, count=None):
    """All ranks have read before any goes on."""
    rows = table.gather(torch.arange(count or table.shape[0])).cpu()
    wgth.get_global_communicator().barrier()
    return rows


def write_parts(prefix, array, count):
    share = -(-len(array) // count)
    for part in range(count):
        np.asarray(array[part * share : (part + 1) * share]).tofile(
            f"{prefix}_part_{part}_of_{count}"
        )


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


class Reference:
    """The optimizers, a row at a time. Only the betas' powers are float32."""

    def __init__(self, weight, kind, **parameters):
        self.kind, self.weight = kind, np.array(weight.numpy(), np.float64)
        defaults = {"epsilon": 1e-8, "beta1": 0.9, "beta2": 0.999, "alpha": 0.99}
        self.parameters = {"weight_decay": 0, "adam_w": 0, **defaults, **parameters}
        self.states = {name: np.zeros_like(self.weight) for name in STATES[kind]}
        if kind == "adam":
            self.states["beta12t"] = np.ones((len(weight), 2), np.float32)

    def step(self, ids, gradients, lr):
        ids, gradients = ids.numpy(), gradients.double().numpy()
        for row in set(ids[ids >= 0]):
            state = {name: table[row] for name, table in self.states.items()}
            self._update(
                self.weight[row], gradients[ids == row].sum(0), lr, state, **self.parameters
            )

    def _update(self, w, g, lr, state, weight_decay, adam_w, epsilon, beta1, beta2, alpha):
        if adam_w:
            w -= lr * weight_decay * w
        else:
            g += weight_decay * w
        if self.kind == "adam":
            state["beta12t"] *= np.array([beta1, beta2], np.float32)
            state["m"][:] = beta1 * state["m"] + (1 - beta1) * g
            state["v"][:] = beta2 * state["v"] + (1 - beta2) * g**2
            first, second = 1 - state["beta12t"].astype(np.float64)
            g = state["m"] / first / (np.sqrt(state["v"] / second) + epsilon)
        elif self.kind == "adagrad":
            state["state_sum"] += g**2
            g /= np.sqrt(state["state_sum"]) + epsilon
        elif self.kind == "rmsprop":
            state["v"][:] = alpha * state["v"] + (1 - alpha) * g**2
            g /= np.sqrt(state["v"]) + epsilon
        w -= lr * g


def batches(step, ranks, rows, columns):
    """Each rank's ids and gradients, with repeats, negative ids and untouched rows."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(-1, rows, (ranks, 6), generator=generator)
    return ids, torch.randn((ranks, 6, columns), generator=generator)


def train(embedding, optimizer, reference, steps, lr=0.1):
    world, module = (
        embedding.get_embedding_tensor().get_comm(),
        wgth.WholeMemoryEmbeddingModule(embedding),
    )
    for step in steps:
        ids, gradients = batches(step, world.get_size(), *reference.weight.shape)
        rows = module(ids[world.get_rank()], torch.float32)
        rows.backward(gradients[world.get_rank()].to(rows.device))
        optimizer.step(lr)
        reference.step(ids.flatten(), gradients.flatten(0, 1), lr)


def assert_matches(embedding, reference):
    found = rows_of(embedding, len(reference.weight))
    np.testing.assert_allclose(found, reference.weight, rtol=1e-4, atol=1e-5)
