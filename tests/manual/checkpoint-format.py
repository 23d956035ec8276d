import torch

import wholestore as ws

ws.save("run/latest", {"emb": ws.Embedding(ws.from_tensor(ws.init(), torch.ones(9, 4)))})
