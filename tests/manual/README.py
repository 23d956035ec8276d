import torch

model = torch.nn.Sequential(torch.nn.Embedding(10, 4))
