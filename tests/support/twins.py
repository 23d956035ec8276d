"""A small model with a table, and its twin in plain torch."""

import torch
from torch import nn

import wholestore as ws
from support.values import random_ids


def new_model(comm, ours, seed=0, **table_options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    return ws.shard_embeddings(comm, model, **table_options) if ours else model


def batch(comm, step):
    return random_ids(40, 12, 10 * step + comm.rank)


def assert_twins(run, tolerance=1e-5):
    """`run(ours)` gives a trained model. Returns the state of ours, which only rank 0 has."""
    ours, theirs = ws.full_state_dict(run(True)), ws.full_state_dict(run(False))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
    return ours
