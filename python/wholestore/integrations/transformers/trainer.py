"""transformers' Trainer, with a row optimizer and with checkpoints that hold no table in memory."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.formats.open import PathLike, as_path
from wholestore.integrations.transformers.saving import (
    save_pretrained,
    tables_by_name,
    tables_left_out,
)
from wholestore.nn.optimizers.combined import Combined, row_optimizers
from wholestore.nn.optimizers.groups import parameters_of
from wholestore.persist.load import load
from wholestore.persist.objects.arguments import unwrapped
from wholestore.persist.save import save

_CHECKPOINT = "wholestore"  # inside each of Trainer's


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, whose checkpoints are written by `ws.save`.

    So each rank writes its own rows, and a table on a `ws.Disk` shares its unchanged files.

    Args:
        *args: Those of transformers' `Trainer`.
        row_optimizer: From `ws.optim`, for the tables. It follows the schedule of learning rates.
        **kwargs: Those of transformers' `Trainer`.

    Raises:
        InvalidValueError: The arguments ask for FSDP or DeepSpeed.

    Example:
        >>> rows = ws.optim.Adam(model, lr=1e-3)
        >>> Trainer(model, arguments, train_dataset=examples, row_optimizer=rows).train()
    """

    def __init__(
        self, *args: Any, row_optimizer: torch.optim.Optimizer | None = None, **kwargs: Any
    ) -> None:
        if row_optimizer is not None and not row_optimizers(row_optimizer):
            raise InvalidTypeError(f"Trainer: row_optimizer must be of ws.optim: {row_optimizer}")
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise InvalidValueError(
                "Trainer: its checkpoints are for one process or DDP; under FSDP, write the loop "
                "and call ws.save"
            )
        self._row_optimizer, self._in_checkpoint = row_optimizer, False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Collective. As transformers' does.

        Args:
            resume_from_checkpoint: A checkpoint, or True for the last one that was finished.
            *args: Those of transformers' `train`.
            **kwargs: Those of transformers' `train`.
        """
        if resume_from_checkpoint is True:
            states = self._output_folder().glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
            finished = {path.parent.name.rpartition("-")[2]: path.parent for path in states}
            if not (steps := list(filter(str.isdecimal, finished))):
                raise InvalidValueError(f"Trainer: {self.args.output_dir} has no whole checkpoint")
            resume_from_checkpoint = str(finished[max(steps, key=int)])
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """transformers' own, combined with the row optimizer.

        Args:
            *args: Those of transformers' `create_optimizer`.
            **kwargs: Those of transformers' `create_optimizer`.

        Raises:
            InvalidValueError: A table of a row optimizer is frozen, as PEFT leaves it.
        """
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._row_optimizer is not None and not row_optimizers(self._bare_optimizer()):
            self.optimizer = optimizer = Combined(optimizer, self._row_optimizer)
        rows = row_optimizers(self._bare_optimizer())
        owned = {id(p) for each in rows for p in parameters_of(each)}
        for name, weight in tables_by_name(self._model()).items():
            if id(weight) in owned and not weight.requires_grad:
                raise InvalidValueError(
                    f"Trainer: {name} has a row optimizer but is frozen, as get_peft_model leaves "
                    "it; call requires_grad_() on it afterwards"
                )
        return optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. Writes the model with `save_pretrained`.

        Of a PEFT model it writes the adapters, and beside them the tables, for `load_checkpoint`.

        Args:
            output_dir: By default that of the arguments.
            _internal_call: transformers' own.
        """
        folder = Path(output_dir) if output_dir else self._output_folder()
        model = unwrapped(self.model)
        pretrained = isinstance(model, transformers.PreTrainedModel) and not _has_adapters(model)
        if pretrained and not self._in_checkpoint:
            save_pretrained(model, folder)
        else:
            progress = self._in_checkpoint and not self.args.save_only_model
            objects = _trained(model) | (self._progress() if progress else {})
            facts = {"has_progress": progress, "table_names": list(objects["tables"])}
            save(folder / _CHECKPOINT, objects | facts)
        if _has_adapters(model):
            with tables_left_out(model):
                return super().save_model(str(folder), _internal_call)
        if self.args.should_save and self.processing_class is not None:
            self.processing_class.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub()

    def _output_folder(self) -> Path:
        assert self.args.output_dir is not None  # the arguments fill in a default
        return Path(self.args.output_dir)

    def _model(self) -> torch.nn.Module:
        assert self.model is not None  # transformers makes no Trainer without one
        return self.model

    def _bare_optimizer(self) -> Any:
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrapper
            optimizer = optimizer.optimizer
        return optimizer

    def _progress(self) -> dict[str, Any]:
        return {"optimizer": self._bare_optimizer(), "scheduler": self.lr_scheduler}

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._in_checkpoint = True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._in_checkpoint = False

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """They are saved with the tables, so that all are of one step."""

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        """Only the adapters. The rest follows with the optimizers, once those are made."""
        if _has_adapters(self.model):
            super()._load_from_checkpoint(checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            path = Path(checkpoint, _CHECKPOINT)
            progress = self._progress() if load(path, {})["has_progress"] else {}
            load(path, _to_fill(self._model(), path) | progress)

    def _load_best_model(self) -> None:
        if _has_adapters(self.model):
            super()._load_best_model()
        assert self.state.best_model_checkpoint is not None  # or transformers would not call this
        load_checkpoint(self._model(), self.state.best_model_checkpoint)


def load_checkpoint(model: torch.nn.Module, folder: PathLike) -> None:
    """Collective. Fills a model with the weights of a checkpoint of our `Trainer`.

    With PEFT those are the tables, and `PeftModel.from_pretrained` loads the adapters.

    Args:
        model: As it was when training began, with its adapters if it had any.
        folder: Such as "run/checkpoint-500", or where `save_model` wrote adapters.

    Raises:
        InvalidValueError: A table that was trained is read-only in this model.

    Example:
        >>> load_checkpoint(model, "run/checkpoint-500")
    """
    path = as_path(folder) / _CHECKPOINT
    load(path, _to_fill(model, path))


def _to_fill(model: torch.nn.Module, path: Path) -> dict[str, Any]:
    """Collective. A table that was read-only in training is not in the checkpoint, and stays."""
    model, saved = unwrapped(model), load(path, {})["table_names"]
    tables = {name: weight.table for name, weight in tables_by_name(model).items() if name in saved}
    for name in saved:
        if name not in tables:
            raise InvalidValueError(
                f"{path} has trained rows for {name}, which is no table of this model; load the "
                "model with the min_rows and the adapters that it was trained with"
            )
        if tables[name].frozen:
            raise InvalidValueError(
                f"{path} has trained rows for {name}, which is read-only in this model; load the "
                "model without quantize, and into memory with a dtype or onto a ws.Disk"
            )
    return _trained(model) | {"tables": tables}


def _has_adapters(model: Any) -> bool:
    return bool(getattr(unwrapped(model), "peft_config", None))


def _trained(model: torch.nn.Module) -> dict[str, Any]:
    """All that training can change, but for adapters, which PEFT saves."""
    named = tables_by_name(model).items()
    objects = {"tables": {name: weight.table for name, weight in named if not weight.table.frozen}}
    if _has_adapters(model):
        return objects
    with tables_left_out(model):
        return objects | {"dense": dict(model.state_dict())}
