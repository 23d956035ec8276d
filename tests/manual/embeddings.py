import torch
from torch.nn.functional import mse_loss as loss_fn
from torch.nn.parallel import DistributedDataParallel

batches = [(torch.randint(1000, (8,)), torch.randn(8, 1)) for _ in range(2)]


def MyModel(emb):
    return torch.nn.Sequential(emb, torch.nn.Linear(64, 1))
