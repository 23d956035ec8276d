from pathlib import Path

import torch

import wholestore as ws

src = torch.arange(100)
dst = src.roll(1)
if ws.init().rank == 0:
    Path("follows.csv").write_text("from,to\nann,bob\nbob,cat\n")
ws.init().barrier()
