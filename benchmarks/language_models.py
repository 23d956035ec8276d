"""Files in the form of Qwen's n-gram table, which are all holes and so take no room."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

NGRAM_SHAPE, PARTS = (320_001_536, 160), 128
MODULE = "model.layers.0.ple.ple_embedding.ngram_embedding"
KEY, SCALE = f"{MODULE}.shard_*.weight", f"{MODULE}.weight_scale"


def write_sparse_table(folder: Path, rows: int, columns: int) -> None:
    """Zeros in e4m3, with one scale, and the index that transformers would write."""
    save_file({SCALE: torch.full([1], 0.01)}, folder / "scale.safetensors")
    files, share = {SCALE: "scale.safetensors"}, -(-rows // PARTS)
    for part in range(PARTS):
        name, count = KEY.replace("*", str(part)), min(share, rows - part * share)
        entry = {
            "dtype": "F8_E4M3",
            "shape": [count, columns],
            "data_offsets": [0, count * columns],
        }
        header, files[name] = json.dumps({name: entry}).encode(), f"table-{part}.safetensors"
        with (folder / files[name]).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + count * columns)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
