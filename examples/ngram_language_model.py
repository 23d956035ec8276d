"""Fine-tunes a Qwen4Exp language model whose n-gram table is larger than the memory that it gets.

torchrun --standalone --nproc-per-node 2 examples/ngram_language_model.py FOLDER

It makes a small model from a config and saves it, as a stand-in for a pretrained one. Then it
trains that model's table where it lies, with LoRA on the rest, and writes files that transformers
loads. A second run goes on from the last checkpoint. It needs transformers, accelerate and peft.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers

import wholestore as ws
from wholestore.integrations.transformers import Trainer, from_pretrained, save_pretrained

WORDS, HEADS, WIDTH = 24, 16, 32  # a token reads one row of WIDTH floats for each head
TABLE, MIN_ROWS = "model.layers.0.ple.ple_embedding.ngram_embedding", 10_000


def write_pretrained(comm: ws.Communicator, disk: ws.Disk, size: int, folder: Path) -> None:
    """A model with a table of `size` bytes. Its rows come from a seed, so none is ever held."""
    config = transformers.Qwen4ExpTextConfig(
        vocab_size=WORDS,
        eos_token_id=0,
        hidden_size=32,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        use_cache=False,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        num_experts=2,
        num_experts_per_tok=1,
        hc_lowrank=8,
        initializer_range=0.2,
        ple_layer_ids=[1],
        ple_embed_dim=HEADS * WIDTH,
        ngram_vocab_size_base=size // (4 * WIDTH * HEADS),
        split_ngram_parts=8,
    )
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.Qwen4ExpForCausalLM(config)
    ws.shard_embeddings(comm, model, min_rows=MIN_ROWS, memory_location=disk, read_limit=0)
    model.to_empty(device="cpu").initialize_weights()  # type: ignore[no-untyped-call]
    save_pretrained(model, folder)
    model.get_submodule(TABLE).weight.close()  # type: ignore[union-attr, operator]


def made_up_text(count: int, seed: int) -> list[dict[str, torch.Tensor]]:
    """Each word follows from the two before it, by a rule that can only be learnt by heart."""
    rule = torch.randint(1, WORDS, (WORDS, WORDS), generator=torch.Generator().manual_seed(0))
    words = list(torch.randint(1, WORDS, (2, count), generator=torch.Generator().manual_seed(seed)))
    while len(words) < 16:
        words.append(rule[words[-2], words[-1]])
    return [{"input_ids": line, "labels": line} for line in torch.stack(words, 1)]


def fine_tune(
    comm: ws.Communicator, folder: Path, table_size: int, memory: int, steps: int
) -> tuple[float, float]:
    """The loss on new text, before and after."""
    disk = ws.Disk(folder / "rows", memory=memory)
    if not (folder / "pretrained/model.safetensors.index.json").exists():
        write_pretrained(comm, disk, table_size, folder / "pretrained")

    kind = transformers.AutoModelForCausalLM
    model = from_pretrained(
        comm, kind, folder / "pretrained", min_rows=MIN_ROWS, memory_location=disk
    )
    table = model.get_submodule(TABLE)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["out_proj"]))
    table.requires_grad_()  # PEFT has frozen all but its adapters

    arguments = transformers.TrainingArguments(
        str(folder / "run"),
        max_steps=steps,
        save_steps=steps // 2,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        learning_rate=1e-3,
        use_cpu=comm.device.type == "cpu",
        ddp_backend="gloo" if comm.device.type == "cpu" and comm.size > 1 else None,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=made_up_text(4096, seed=1),
        eval_dataset=made_up_text(64, seed=2),
        row_optimizer=ws.optim.Adam(table, lr=0.1),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(folder.glob("run/*/trainer_state.json")) or None)
    after = trainer.evaluate()["eval_loss"]
    save_pretrained(model.merge_and_unload(), folder / "tuned")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--table-mib", type=int, default=256)
    parser.add_argument("--memory-mib", type=int, default=16, help="of rows, on each rank")
    parser.add_argument("--steps", type=int, default=40)
    given = parser.parse_args()
    with ws.init() as comm:
        sizes = given.table_mib << 20, given.memory_mib << 20
        before, after = fine_tune(comm, given.folder, *sizes, given.steps)
        if comm.rank == 0:
            print(f"loss on new text: {before:.2f} before, {after:.2f} after")
