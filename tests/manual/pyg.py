import torch
from torch_geometric.data import Data

own_seeds = torch.arange(100)
data = Data(torch.ones(100, 4), torch.stack([own_seeds, own_seeds.roll(1)]))
