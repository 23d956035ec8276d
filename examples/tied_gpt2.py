"""Hugging Face's Trainer and a small GPT-2, whose output layer is tied to its token embeddings.

torchrun --standalone --nproc-per-node 2 examples/tied_gpt2.py FOLDER

It is an ordinary script, but for the call of `shard_embeddings`. The model learns to count in
steps, and `from_pretrained(FOLDER)` loads it without wholestore.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import wholestore as ws

TOKENS, LENGTH, SEQUENCES = 128, 12, 1024


def made_up_text() -> list[dict[str, torch.Tensor]]:
    starts, steps = torch.randint(TOKENS, (SEQUENCES, 1)), torch.randint(1, 3, (SEQUENCES, 1))
    sequences = (starts + steps * torch.arange(LENGTH)) % TOKENS
    return [{"input_ids": tokens, "labels": tokens} for tokens in sequences]


def main(folder: str) -> None:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=32,
        learning_rate=5e-3,
        weight_decay=0.01,
        logging_steps=16,
        use_cpu=not torch.cuda.is_available(),
    )
    set_seed(0)
    config = GPT2Config(
        vocab_size=TOKENS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.n_positions = LENGTH
    model = GPT2LMHeadModel(config)
    ws.shard_embeddings(ws.init(), model)

    trainer = Trainer(model, arguments, train_dataset=made_up_text())
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
