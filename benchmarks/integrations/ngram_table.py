"""Training Qwen's n-gram table of 320,001,536 x 160 for 250,000 tokens, in a cgroup of 4 GiB.

The table is FP8 in sparse files, so reading it costs no time on the disk. The model around it is
tiny. Tokens are random, which touches more rows than text would. Rows train in float32, with Adam.
"""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import wholestore as ws
from benchmarks.cgroups import memory_cgroup
from benchmarks.language_models import MODULE, NGRAM_SHAPE, write_sparse_table
from benchmarks.measure import Result, Scale, proc_bytes
from wholestore.integrations.transformers import from_pretrained

CAP, MEMORY, TOKENS, WORDS, LINE, LINES = 4 * 2**30, 2**30, 250_000, 1024, 125, 32


def run(scale: Scale) -> Iterator[Result]:
    # Not in the usual temporary folder, which may lie in memory.
    with memory_cgroup(CAP) as cgroup, tempfile.TemporaryDirectory(dir=".") as folder:
        fork, spawn = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")
        context = fork if scale.quick else spawn
        results, sender = context.Pipe(duplex=False)
        process = context.Process(target=_train, args=(Path(folder), cgroup, scale, sender))
        process.start()
        process.join()
        assert process.exitcode == 0, f"training ended with status {process.exitcode}"
        tokens, seconds, peak, written = results.recv()
    limit = "under that limit" if cgroup else "with no limit, since no cgroup may be made here"
    yield Result(f"peak memory for {tokens:,} tokens, in GiB", peak / 2**30, 4, limit, at_most=True)
    yield Result("tokens a second", tokens / seconds, None, f"{written / 2**30:.1f} GiB on disk")


def _write_model(folder: Path, scale: Scale) -> None:
    config = transformers.Qwen4ExpTextConfig(
        vocab_size=WORDS,
        eos_token_id=0,
        hidden_size=16,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        use_cache=False,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=8,
        hc_lowrank=8,
        ple_layer_ids=[1],
        ple_embed_dim=16 * NGRAM_SHAPE[1],
        ngram_vocab_size_base=1000,
    )
    dense = transformers.Qwen4ExpForCausalLM(config).state_dict()
    config.ngram_vocab_size_base = scale.of(20_000_000)
    with torch.device("meta"):
        outline = transformers.Qwen4ExpForCausalLM(config)
    shape, hashing = outline.get_parameter(f"{MODULE}.weight").shape, MODULE.rpartition(".")[0]
    assert scale.quick or shape == NGRAM_SHAPE
    heads = outline.get_submodule(hashing)
    dense[f"{hashing}.ngram_heads_vocab_sizes"] = torch.tensor(heads.head_vocab_sizes)
    dense[f"{hashing}.ngram_heads_offsets"] = torch.tensor(heads.head_offsets)
    del dense[f"{MODULE}.weight"]
    config.save_pretrained(folder)
    save_file(dense, folder / "dense.safetensors")
    write_sparse_table(folder, *shape)
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(dense, "dense.safetensors")
    path.write_text(json.dumps(index))


def _train(folder: Path, cgroup: Path | None, scale: Scale, results: Connection) -> None:
    if cgroup is not None:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    _write_model(folder, scale)
    with ws.init(device="cpu") as comm:
        disk = ws.Disk(folder / "rows", memory=2**26 if scale.quick else MEMORY)
        model = from_pretrained(
            comm, transformers.Qwen4ExpForCausalLM, folder, memory_location=disk
        )
        table = model.get_submodule(MODULE)
        optimizer = ws.optim.Combined(torch.optim.Adam(model.parameters()), ws.optim.Adam(table))
        batches = torch.randint(1, WORDS, (scale.of(TOKENS) // LINE, LINE)).split(LINES)
        first: list[torch.Tensor] = []
        hook = table.register_forward_pre_hook(lambda _, inputs: first.extend(inputs))
        start = time.perf_counter()
        for batch in batches:
            model.train()(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            hook.remove()
        seconds = time.perf_counter() - start
        # The first batch's rows began as zeros. A line's last token has no loss.
        assert table.weight.gather(first[0][:, :-1]).any(-1).all()
        written = sum(path.stat().st_blocks * 512 for path in (folder / "rows").rglob("*"))
    results.send(
        (sum(map(torch.numel, batches)), seconds, proc_bytes("self/status", "VmHWM"), written)
    )
