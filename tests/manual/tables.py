import torch

full, shard = torch.ones(10, 4), torch.ones(5, 4)
