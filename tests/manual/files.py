import os

import numpy as np
import torch

import wholestore as ws

comm = ws.init()
if comm.rank == 0:
    os.mkdir("features")
    for part in range(2):
        np.save(f"features/part-{part}.npy", np.ones((5, 4), np.float32))
model = torch.nn.Sequential(ws.Embedding(ws.from_tensor(comm, torch.ones(9, 4))))
dense, rows = torch.optim.Adam(model.parameters()), ws.optim.Adam(model)
