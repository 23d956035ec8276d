import os

import numpy as np
import torch
from safetensors.torch import save_file

import wholestore as ws

comm = ws.init()
if comm.rank == 0:
    os.mkdir("features")
    for part in range(2):
        np.save(f"features/part-{part}.npy", np.ones((5, 4), np.float32))
    os.mkdir("model")
    open("model/config.json", "w").close()
    codes = {f"shard_{i}.weight": torch.ones(5, 4).to(torch.float8_e4m3fn) for i in range(2)}
    named = {f"ple.ngram_embedding.{name}": rows for name, rows in codes.items()}
    save_file(
        named | {"ple.ngram_embedding.weight_scale": torch.ones(1)}, "model/model.safetensors"
    )
model = torch.nn.Sequential(ws.Embedding(ws.from_tensor(comm, torch.ones(9, 4))))
dense, rows = torch.optim.Adam(model.parameters()), ws.optim.Adam(model)
