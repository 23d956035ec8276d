"""Runs a model that two_towers.py has exported, in a process that cannot import wholestore.

python examples/run_exported.py MODEL.pt2 REQUEST.pt RESULT.pt
"""

import sys

import torch

if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    sys.modules["wholestore"] = None  # type: ignore[assignment]
    model, request, result = sys.argv[1:]
    with torch.no_grad():
        torch.save(torch.export.load(model).module()(*torch.load(request)), result)
