import torch

features, degrees, ids = torch.ones(100, 4), torch.arange(100), torch.arange(9)
