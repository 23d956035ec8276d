import torch
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GraphSAGE

import wholestore as ws

comm = ws.init()
train_ids = src = torch.arange(100)
dst = src.roll(1)
x, labels = ws.from_tensor(comm, torch.ones(100, 4)), ws.from_tensor(comm, src % 3)
model = GraphSAGE(4, 8, 3, 3)
