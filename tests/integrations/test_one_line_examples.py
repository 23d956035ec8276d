"""The examples that gain one line reach, under torchrun, the weights that they reach without it."""

import re
from pathlib import Path

import safetensors.torch
import torch

from support.process import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"
LINE = "    ws.shard_embeddings(ws.init(), model)\n"

# One job runs all four scripts, since its start takes longer than they do.
JOB = """
import runpy, sys, torch, wholestore as ws
torch.distributed.init_process_group("gloo")
for name in "ours", "plain":
    folder = f"{sys.argv[1]}/{name}"
    runpy.run_path(f"{folder}/lightgcn.py")["main"](f"{folder}/lightgcn.pt", torch.device("cpu"))
    runpy.run_path(f"{folder}/tied_gpt2.py")["main"](folder)
ws.finalize()
torch.distributed.destroy_process_group()
"""


def test_lightgcn_and_a_tied_gpt2(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, line in ("ours", LINE), ("plain", ""):
        (tmp_path / name).mkdir()
        for example in "lightgcn.py", "tied_gpt2.py":
            before, after = (EXAMPLES / example).read_text().split(LINE)
            (tmp_path / name / example).write_text(before + line + after)
    (tmp_path / "job.py").write_text(JOB)
    result = torchrun(2, tmp_path / "job.py", tmp_path)
    assert result.returncode == 0, result.stderr

    def weights(name):
        gpt2 = safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        return torch.load(tmp_path / name / "lightgcn.pt"), gpt2

    torch.testing.assert_close(weights("ours"), weights("plain"), atol=1e-4, rtol=0)
    assert float(re.search(r"([\d.]+)% of the recommendations", result.stdout)[1]) > 90  # of 10
