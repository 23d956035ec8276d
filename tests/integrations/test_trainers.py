"""Models with tables inside Lightning, Accelerate and the Trainer, beside their twins."""

import pytest
import torch

import wholestore as ws
from support.ranks import RankPool
from support.twins import assert_twins, batch, new_model
from support.values import random_ids

pytestmark = pytest.mark.backends("cpu")


@pytest.fixture(scope="module")
def pool():
    """Ranks of their own, since these libraries keep global state."""
    with RankPool() as ranks:
        yield ranks


def new_optimizer(model, kind, ours):
    """Adagrad has state, and leaves rows without a gradient alone as a row optimizer does."""
    if kind == "AdamW":
        return torch.optim.AdamW(model.parameters(), 0.05)
    dense = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.01)
    if not ours:
        return dense
    return ws.optim.Combined(dense, ws.optim.Adagrad(model, 0.1, initial_accumulator_value=0.01))


def new_trainer(comm, epochs, folder, **options):
    import lightning

    return lightning.Trainer(
        accelerator="cpu",
        devices=comm.size,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=folder,
        **options,
    )


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("kind", "memory_type"), [("AdamW", "auto"), ("Combined", "auto"), ("AdamW", "distributed")]
)
def test_lightning_trains_saves_and_resumes(comm, tmp_path, kind, memory_type):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, ours, seed):
            super().__init__()
            self.ours, self.model = ours, new_model(comm, ours, seed, memory_type=memory_type)

        def training_step(self, ids, _):
            return self.model(ids).square().mean()

        def validation_step(self, ids, _):
            return self.model(ids)

        def configure_optimizers(self):
            optimizer = new_optimizer(self, kind, self.ours)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def on_save_checkpoint(self, checkpoint):
            if memory_type == "distributed":  # as between hosts
                checkpoint["state_dict"] = ws.full_state_dict(self)
                checkpoint["optimizer_states"] = [*map(ws.full_state_dict, self.trainer.optimizers)]

    def fit(task, epochs, folder, checkpoint=None):
        trainer = new_trainer(comm, epochs, tmp_path / folder, gradient_clip_val=0.2)
        ids = torch.utils.data.DataLoader(random_ids(40, 48, 0), batch_size=6)
        trainer.fit(task, ids, ids, ckpt_path=checkpoint)
        return trainer.checkpoint_callback.best_model_path

    def run(ours):
        saved = fit(Task(True, seed=0), 1, "first") if ours else None
        fit(task := Task(ours, seed=int(ours)), 2, f"{ours}", saved)
        return task

    assert_twins(run)


def test_lightning_resumes_a_keyed_table_from_a_folder_of_its_own(comm, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        strict_loading = False

        def __init__(self, seed):
            super().__init__()
            self.model, self.resumed = new_model(comm, False, seed), None
            self.model[0] = ws.Embedding(ws.create_keyed_tensor(comm, "cpu", torch.float32, [8]))

        def training_step(self, keys, _):
            return self.model(keys).square().mean()

        def configure_optimizers(self):
            optimizer = new_optimizer(self, "Combined", ours=True)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        def on_save_checkpoint(self, checkpoint):
            folder = f"{self.trainer.default_root_dir}/step-{self.global_step}"
            ws.save(folder, {"model": self, "opt": self.trainer.optimizers[0]})
            checkpoint.update(state_dict={}, optimizer_states=[], folder=folder)

        def on_load_checkpoint(self, checkpoint):
            self.resumed = checkpoint["folder"]

        def on_train_start(self):
            if self.resumed:
                ws.load(self.resumed, {"model": self, "opt": self.trainer.optimizers[0]})

    keys = random_ids(40, 48, 0) * -(2**57)

    def fit(seed, epochs, folder, checkpoint=None):
        trainer = new_trainer(comm, epochs, tmp_path / folder)
        batches = torch.utils.data.DataLoader(keys, batch_size=12)
        trainer.fit(task := Task(seed), batches, ckpt_path=checkpoint)
        return task.model(keys).detach(), trainer.checkpoint_callback.best_model_path

    halfway, saved = fit(0, 1, "first")
    resumed, unbroken = fit(1, 2, "second", saved)[0], fit(0, 2, "whole")[0]
    torch.testing.assert_close(resumed, unbroken)
    assert not torch.allclose(resumed, halfway)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["AdamW", "Combined"])
def test_accelerate_prepares_saves_and_loads(comm, tmp_path, kind):
    from accelerate import Accelerator

    def train(ours, seed, steps, load=False):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        assert accelerator.num_processes == comm.size
        model = new_model(comm, ours, seed)
        model, optimizer = accelerator.prepare(model, new_optimizer(model, kind, ours))
        if load:
            accelerator.load_state(tmp_path)
        for step in steps:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch(comm, step)).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        return model

    def run(ours):
        if ours:
            train(True, 0, range(4))
        return train(True, 1, range(4, 8), load=True) if ours else train(False, 0, range(8))

    assert_twins(run)


def test_a_save_from_one_rank_that_cannot_read_the_rows_names_the_way_out(comm, tmp_path):
    from accelerate import Accelerator

    model = new_model(comm, True, memory_type="distributed")
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model, ws.optim.Adam(model))
    if comm.rank == 0:
        with pytest.raises(ws.InvalidTypeError, match=r"ws\.save"):
            accelerator.save(model.state_dict(), tmp_path / "model", safe_serialization=True)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [None, "Combined"])
def test_the_trainer_trains_saves_and_resumes_a_tied_model(comm, tmp_path, kind):
    import transformers

    sizes = {"vocab_size": 40, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6}
    examples = [dict.fromkeys(("input_ids", "labels"), random_ids(40, 6, n)) for n in range(24)]

    def fit(ours, seed, checkpoint=None):
        torch.manual_seed(seed)
        config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
        model = transformers.GPT2LMHeadModel(config)
        if ours:
            ws.shard_embeddings(comm, model)
        arguments = transformers.TrainingArguments(
            tmp_path / f"{ours}-{seed}",
            use_cpu=True,
            per_device_train_batch_size=3,
            num_train_epochs=1,
            learning_rate=0.01,
            adam_epsilon=1e-5,  # which keeps the rounding errors of a zero gradient small
            weight_decay=0.1,
            save_steps=2,
            disable_tqdm=True,
        )
        optimizers = kind and new_optimizer(model, kind, ours), None
        transformers.Trainer(model, arguments, None, examples, optimizers=optimizers).train(
            checkpoint
        )
        return model

    def run(ours):
        model = fit(ours, 0)
        if not ours:
            return model
        comm.barrier()
        model.save_pretrained(tmp_path / "pretrained", is_main_process=comm.rank == 0)
        return fit(True, 1, str(tmp_path / "True-0/checkpoint-2"))

    if trained := assert_twins(run):
        saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "pretrained")
        assert saved.lm_head.weight is saved.transformer.wte.weight
        torch.testing.assert_close(saved.state_dict(), trained, atol=1e-5, rtol=0)
