"""Language models whose tables are never held whole, beside plain transformers."""

import json
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import wholestore as ws
from support.language_models import write_qwen
from support.ranks import RankPool

pytestmark = pytest.mark.backends("cpu")

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"
WEIGHT = f"{TABLE}.weight"


@pytest.fixture(scope="module")
def pool():
    """Ranks of their own, since transformers keeps global state."""
    with RankPool() as ranks:
        yield ranks


def load_ours(comm, folder, **options):
    import transformers

    from wholestore.integrations.transformers import from_pretrained

    return from_pretrained(comm, transformers.AutoModelForCausalLM, folder, min_rows=100, **options)


def load_plain(folder):
    import transformers

    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(notes.values())
    return model


def tokens(seed, batch=2):
    return torch.randint(1, 97, (batch, 8), generator=torch.Generator().manual_seed(seed))


def assert_same_logits(ours, plain):
    with torch.no_grad():
        assert torch.equal(ours(tokens(99)).logits, plain(tokens(99)).logits)


def stored_shapes(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in folder.glob("*.safetensors")} == set(index.values())
    files = [load_file(folder / file) for file in set(index.values())]
    return {key: tensor.shape for file in files for key, tensor in file.items()}


@pytest.mark.parametrize("location", ["cpu", "trained on disk"])
def test_qwens_rows_follow_sparse_adams_and_go_back_into_its_files(comm, tmp_path, location):
    from wholestore.integrations.transformers import save_pretrained

    folder = write_qwen(comm, tmp_path / "qwen")
    place = location if location == "cpu" else ws.Disk(tmp_path / "rows", memory=2**16)
    ours, plain = load_ours(comm, folder, memory_location=place), load_plain(folder)
    assert isinstance(ours.get_parameter(WEIGHT), ws.WholeTensor)
    assert_same_logits(ours, plain)

    plain.get_submodule(TABLE).sparse, before = True, plain.get_parameter(WEIGHT).clone()
    rows, sparse = (
        ws.optim.Adam(ours, lr=0.01),
        torch.optim.SparseAdam([plain.get_parameter(WEIGHT)], lr=0.01),
    )
    for step in range(3):
        batches = [tokens(step % 2 * 10 + rank) for rank in range(comm.size)]
        ours(batches[comm.rank], labels=batches[comm.rank]).loss.backward()
        (sum(plain(batch, labels=batch).loss for batch in batches) / comm.size).backward()
        for optimizer in rows, sparse:
            optimizer.step()
            optimizer.zero_grad()
    assert (plain.get_parameter(WEIGHT) - before).abs().max() > 0.02

    shapes = stored_shapes(folder)
    with mock.patch("wholestore.integrations.transformers.saving._BLOCK_BYTES", 10_000):
        save_pretrained(ours, folder)  # over the files that it is reading
    assert stored_shapes(folder) == shapes
    written = load_plain(folder)
    torch.testing.assert_close(written.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert_same_logits(ours, written)


def test_an_fp8_table_is_read_in_place_and_saved_as_numbers(comm, tmp_path):
    from wholestore.integrations.transformers import save_pretrained

    folder = write_qwen(comm, tmp_path / "qwen")
    plain, scale = load_plain(folder), torch.tensor([0.001])
    weight = plain.get_parameter(WEIGHT).data
    weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
    if comm.rank == 0:
        state = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
        state |= {k: (v / scale).to(torch.float8_e4m3fn) for k, v in state.items() if TABLE in k}
        (tmp_path / "fp8").mkdir()
        save_file(state | {f"{TABLE}.weight_scale": scale}, tmp_path / "fp8/model.safetensors")
        settings = {"quant_method": "fp8", "modules_to_convert": ["ngram_embedding"]}
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = settings | {"modules_to_not_convert": ["lm_head"]}
        (tmp_path / "fp8/config.json").write_text(json.dumps(config))
    comm.barrier()
    disk = ws.Disk(tmp_path / "rows", memory=2**16)
    for options in {"memory_location": disk}, {"dtype": torch.float32}, {"memory_location": "disk"}:
        ours = load_ours(comm, tmp_path / "fp8", **options)
        assert ours.get_parameter(WEIGHT).requires_grad == (
            options.get("memory_location") != "disk"
        )
        assert_same_logits(ours, plain)
    save_pretrained(ours, tmp_path / "saved")
    assert_same_logits(load_plain(tmp_path / "saved"), plain)


def test_a_model_with_vision_whole_and_as_its_text_part_under_fsdp(comm, tmp_path):
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from wholestore.integrations.transformers import from_pretrained, save_pretrained

    folder = write_qwen(comm, tmp_path / "qwen", with_vision=True)
    whole = from_pretrained(comm, transformers.AutoModelForImageTextToText, folder, min_rows=100)
    save_pretrained(whole, tmp_path / "whole")
    assert stored_shapes(tmp_path / "whole") == stored_shapes(folder)

    text = load_ours(comm, folder)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    assert_same_logits(text, plain)
    save_pretrained(
        fully_shard(text, mesh=init_device_mesh("cpu", (comm.size,))), tmp_path / "text"
    )
    assert stored_shapes(tmp_path / "text").items() < stored_shapes(folder).items()
    torch.testing.assert_close(load_plain(tmp_path / "text").state_dict(), plain.state_dict())
    with pytest.raises(ws.InvalidTypeError, match="without fully_shard"):
        ws.unshard(text)


def test_a_tied_table_and_the_models_options(comm, tmp_path):
    import transformers

    from wholestore.integrations.transformers import from_pretrained, save_pretrained

    config = transformers.GPT2Config(vocab_size=200, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    if comm.rank == 0:
        transformers.GPT2Model(config).save_pretrained(tmp_path)  # whose keys have no prefix
    comm.barrier()
    kind, options = transformers.GPT2LMHeadModel, {"dtype": torch.bfloat16, "resid_pdrop": 0.5}
    ours = from_pretrained(comm, kind, tmp_path, min_rows=100, model_options=options)
    assert ours.lm_head.weight is ours.transformer.wte.weight
    assert (ours.lm_head.weight.table.dtype, ours.config.resid_pdrop) == (torch.float32, 0.5)
    assert_same_logits(ours, plain := kind.from_pretrained(tmp_path, **options))

    def full_disk(*_):
        raise OSError(28, os.strerror(28))

    with (
        mock.patch("wholestore.integrations.transformers.saving._write_back", full_disk),
        pytest.raises(ws.FileError, match="No space left"),
    ):
        save_pretrained(ours, tmp_path)
    comm.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    comm.barrier()
    save_pretrained(ours, tmp_path)
    assert "lm_head.weight" not in stored_shapes(tmp_path)
    assert_same_logits(load_plain(tmp_path), plain)

    for folder, options, message in [
        (tmp_path / "none", {}, "no folder with config.json"),
        (tmp_path, {"device_map": "cpu"}, "pass it in model_options"),
        (tmp_path, {"model_options": {"vocab_size": 300}}, r"\[200, 8\] in the files"),
    ]:
        with pytest.raises(ws.WholeStoreError, match=message):
            from_pretrained(comm, kind, folder, min_rows=100, **options)


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_resumes_and_never_reads_the_table_whole(comm, tmp_path, lora):
    import peft
    import transformers

    from wholestore.integrations.transformers import Trainer, load_checkpoint

    folder = write_qwen(comm, tmp_path / "qwen")
    examples = [{"input_ids": row, "labels": row} for row in tokens(0, 16)]

    def new_trainer(name, unfreeze=True):
        model = load_ours(comm, folder, memory_location=ws.Disk(tmp_path / name, memory=2**16))
        weight = model.get_parameter(WEIGHT)
        weight.read_limit, rows = 0, ws.optim.Adam(model, lr=0.01)
        if lora:
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["out_proj"]))
            weight.requires_grad_(unfreeze)
        arguments = transformers.TrainingArguments(
            tmp_path / "run",
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=0.01,
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
        )
        return Trainer(model, arguments, train_dataset=examples, row_optimizer=rows)

    def state(trainer):
        return ws.full_state_dict(trainer.model)

    first = new_trainer("first")
    start = state(first)
    with mock.patch("wholestore.table.front.shard_tensor.read_rows", side_effect=AssertionError):
        first.train()
        first.save_model(tmp_path / "final")
        if comm.rank == 0:  # as if the job had been killed in its last save
            (tmp_path / "run/checkpoint-4/trainer_state.json").unlink()
        comm.barrier()
        second = new_trainer("second")
        second.train(resume_from_checkpoint=True)
    trained = state(first)
    torch.testing.assert_close(state(second), trained, atol=0, rtol=0)
    moved = [name for name in start if not torch.equal(start[name], trained[name])]
    if comm.rank == 0:
        assert any(WEIGHT in name for name in moved)
        assert all(WEIGHT in name or "lora" in name for name in moved) == lora
        assert len(moved) > 1

    second.state.best_model_checkpoint = str(tmp_path / "run/checkpoint-2")
    second._load_best_model()
    earlier = state(second)
    assert [name for name in start if not torch.equal(earlier[name], trained[name])] == moved

    if lora:
        served = peft.PeftModel.from_pretrained(load_ours(comm, folder), tmp_path / "final")
        load_checkpoint(served, tmp_path / "final")
        in_place = load_ours(comm, folder, memory_location="disk")
        with pytest.raises(ws.InvalidValueError, match="which is no table of this model"):
            load_checkpoint(in_place, tmp_path / "final")
        in_place = peft.PeftModel.from_pretrained(in_place, tmp_path / "final")
        with pytest.raises(ws.InvalidValueError, match="which is read-only in this model"):
            load_checkpoint(in_place, tmp_path / "final")
        # Adapters that were trained beside a read-only table also fit a model with one in memory.
        Trainer(in_place, first.args).save_model(tmp_path / "adapters")
        load_checkpoint(served, tmp_path / "adapters")
        with pytest.raises(ws.InvalidValueError, match="frozen, as get_peft_model leaves it"):
            new_trainer("third", unfreeze=False).train()
    else:
        served = load_plain(tmp_path / "final")
    assert_same_logits(served, first.model.eval())


def test_the_example_learns_its_text_by_heart(comm, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/ngram_language_model.py"))
    before, after = example["fine_tune"](comm, tmp_path, 2**24, 2**21, 20)
    assert after < 0.8 * before
    lines = torch.stack([line["input_ids"] for line in example["made_up_text"](64, seed=2)])
    assert load_plain(tmp_path / "tuned")(lines, labels=lines).loss.item() == pytest.approx(
        after, 1e-3
    )
