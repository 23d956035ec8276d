import torch

import wholestore as ws
from support.language_models import write_qwen

write_qwen(ws.init(), "qwen")
examples = [{"input_ids": row, "labels": row} for row in torch.arange(1, 65).view(16, 4)]
