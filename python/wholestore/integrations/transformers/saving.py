"""Saving a model with tables as files that plain transformers loads."""

import functools
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from wholestore.comm.communicator import Communicator, job_of, live_job
from wholestore.comm.job import Job
from wholestore.device.host import CPU, as_bytes
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.filesystem import make_durable, replace_file
from wholestore.formats.open import MODEL_FILE, MODEL_INDEX, PathLike, as_path, shards_of_model
from wholestore.formats.source import naming
from wholestore.formats.torch_files import safetensors_keys
from wholestore.nn.weights.trainable import TRAINABLE_DTYPES
from wholestore.nn.weights.weight import Weight
from wholestore.persist.export.full_state_dict import full_state_dict
from wholestore.persist.objects.arguments import check_table, unwrapped
from wholestore.persist.stored.data_files import PORTABLE_DTYPES
from wholestore.table.front.create import rows_per_chunk
from wholestore.table.front.shard_tensor import refuse_keyed
from wholestore.table.front.whole_tensor import WholeTensor, table_of
from wholestore.table.table import pausing_workers

_OPERATION = "save_pretrained"
_DRAFTS = ".wholestore-saving"
_BLOCK_BYTES = 4 * 2**20


class TablePart(NamedTuple):
    """One tensor, in a file of its own."""

    key: str
    rows: range
    path: Path


def save_pretrained(
    model: torch.nn.Module,
    folder: PathLike,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    comm: Communicator | None = None,
) -> None:
    """Collective. `model.save_pretrained(folder)`, which writes the tables a block at a time.

    A table is cut into the tensors that transformers would write, and the ranks share those. The
    folder's old weights stay whole until the new ones are.

    Args:
        model: Of transformers. Merge a PEFT model's adapters first, with `merge_and_unload()`.
        folder: One that every rank sees. It may be the one that the model came from.
        dtype: Of the tables in the files; by default that of their lookups.
        max_shard_size: Of a file of the other weights.
        comm: The tables' communicator, if that is a split one.

    Raises:
        FileError: A file cannot be written.
        InvalidTypeError: A table is keyed, or the model still has adapters.

    Example:
        >>> save_pretrained(model, "tuned")
    """
    job = live_job(_OPERATION) if comm is None else job_of(comm, _OPERATION)
    with job.section(_OPERATION):
        with job.publishing(_OPERATION) as vote:
            model, folder = _checked(unwrapped(model), dtype), as_path(folder)
            drafts, weights = folder / _DRAFTS, tables_by_name(model)
            for name, weight in weights.items():
                check_table(job, name, table_of(weight, name))
                refuse_keyed(weight.table, name)
            parts = [
                _parts(model, *pair, drafts / str(i)) for i, pair in enumerate(weights.items())
            ]
            vote.signature = f"{list(weights)}, {dtype}"
            if job.rank == 0:
                with naming(drafts):
                    shutil.rmtree(drafts, ignore_errors=True)  # a killed save's
                    drafts.mkdir(parents=True)
        try:
            _save_dense(job, model, drafts, max_shard_size, comm)
            for weight, own in zip(weights.values(), parts, strict=True):
                with pausing_workers(job, _OPERATION, [table_of(weight, "weight")]):
                    _save_table(job, weight.table, dtype or weight.dtype, own)
            with job.vote(_OPERATION), naming(folder):
                if job.rank == 0:
                    _publish(drafts, folder, [part.path for own in parts for part in own], model)
        except BaseException:
            if job.rank == 0:
                shutil.rmtree(drafts, ignore_errors=True)
            raise


def tables_by_name(model: torch.nn.Module) -> dict[str, Weight]:
    """A tied one is under the name that transformers keeps."""
    dropped = getattr(model, "all_tied_weights_keys", None) or {}
    named = sorted(model.named_parameters(remove_duplicate=False), key=lambda p: p[0] in dropped)
    first: dict[int, tuple[str, Weight]] = {}
    for name, parameter in named:
        if isinstance(parameter, Weight):
            first.setdefault(id(parameter), (name, parameter))
    return dict(first.values())


@contextmanager
def tables_left_out(model: torch.nn.Module) -> Iterator[None]:
    """Of its `state_dict`, which transformers and PEFT would read whole."""

    def drop(name: str, module: object, state: dict[str, Any], prefix: str, _: object) -> None:
        state.pop(prefix + name, None)

    with ExitStack() as hooks:
        for module in model.modules():
            for name, parameter in module.named_parameters("", False, False):
                if isinstance(parameter, Weight):
                    hook = module.register_state_dict_post_hook(functools.partial(drop, name))
                    hooks.callback(hook.remove)
        yield


def _checked(model: Any, dtype: torch.dtype | None) -> PreTrainedModel:
    if hasattr(model, "merge_and_unload") or getattr(model, "_hf_peft_config_loaded", False):
        raise InvalidTypeError(
            "the model has adapters; pass model.merge_and_unload(), or keep them apart with the "
            "save_model of this module's Trainer"
        )
    if not isinstance(model, PreTrainedModel):
        raise InvalidTypeError(f"it takes a model of transformers, not a {type(model).__name__}")
    if dtype is not None and dtype not in TRAINABLE_DTYPES:
        raise InvalidTypeError(f"dtype must be one of {TRAINABLE_DTYPES}, not {dtype}")
    return model


def _parts(model: PreTrainedModel, name: str, weight: Weight, stem: Path) -> list[TablePart]:
    pieces = revert_weight_conversion(model, {name: torch.empty(weight.shape, device="meta")})
    parts: list[TablePart] = []
    first = 0
    for key, piece in pieces.items():
        lies_next = piece.storage_offset() == first * weight.shape[1:].numel()
        if piece.shape[1:] != weight.shape[1:] or not piece.is_contiguous() or not lies_next:
            raise InvalidValueError(f"transformers saves {name} as {key}, which is no run of rows")
        path = stem.with_name(f"table-{stem.name}-{len(parts)}.safetensors")
        parts.append(TablePart(key, range(first, first + len(piece)), path))
        first += len(piece)
    return parts


def _save_dense(
    job: Job, model: PreTrainedModel, drafts: Path, size: int | str, comm: Communicator | None
) -> None:
    with tables_left_out(model):
        under_fsdp = any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
        state = full_state_dict(model, comm=comm) if under_fsdp else None
        with job.vote(_OPERATION):
            if job.rank == 0:
                model.save_pretrained(drafts, state_dict=state, max_shard_size=size)


def _save_table(job: Job, table: WholeTensor, dtype: torch.dtype, parts: list[TablePart]) -> None:
    """One rank writes each file, since NFS may lose writes that two hosts make to one page."""
    row_bytes = table.shape[1:].numel() * dtype.itemsize
    step, owners = rows_per_chunk(row_bytes, _BLOCK_BYTES), table_of(table, "table").partition
    blocks: list[list[tuple[TablePart, int]]] = [[] for _ in range(job.size)]
    for each in parts:
        middle = each.rows.start + len(each.rows) // 2  # so that most rows are the writer's own
        writer = sum(start <= middle for start in owners.starts[1:-1])
        blocks[writer] += [(each, done) for done in range(0, max(len(each.rows), 1), step)]
    for turn in range(max(map(len, blocks))):
        part, done = blocks[job.rank][turn] if turn < len(blocks[job.rank]) else (None, 0)
        span = part.rows[done : done + step] if part else range(0)
        rows = table.gather(torch.arange(len(span), device=CPU) + span.start, dtype=dtype)
        with job.vote(_OPERATION):
            if part is not None:
                with naming(part.path), part.path.open("ab") as file:
                    if done == 0:
                        file.write(_header(part, table, dtype))
                    file.write(as_bytes(rows.cpu()).numpy().data)
                    _write_back(file, done + step >= len(part.rows))


def _write_back(file: Any, is_last: bool) -> None:
    """Starts it now, so that dirty pages do not pile up against a memory limit."""
    file.flush()
    if is_last:
        os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _header(part: TablePart, table: WholeTensor, dtype: torch.dtype) -> bytes:
    shape = torch.Size([len(part.rows), *table.shape[1:]])
    offsets = [0, shape.numel() * dtype.itemsize]
    entry = {"dtype": PORTABLE_DTYPES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": {"format": "pt"}, part.key: entry}).encode()
    text += b" " * (-len(text) % 8)  # which aligns the rows
    return len(text).to_bytes(8, "little") + text


def _publish(drafts: Path, folder: Path, tables: list[Path], model: PreTrainedModel) -> None:
    """No old file of weights is written over, and the new index replaces the old one last."""
    old, new = shards_of_model(folder), [*shards_of_model(drafts), *tables]
    names = [f"model-{i:05d}-of-{len(new):05d}.safetensors" for i in range(1, len(new) + 1)]
    if any(path.name in names for path in old):
        token = secrets.token_hex(4)
        names = [name.replace("-", f"-{token}-", 1) for name in names]
    files: dict[str, str] = {}
    size = 0
    for path, name in zip(new, names, strict=True):
        files |= dict.fromkeys(safetensors_keys(path), name)
        with path.open("rb") as file:
            size += path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")
        replace_file(path, folder / name)
    totals = {"total_parameters": model.num_parameters(), "total_size": size}
    index = json.dumps({"metadata": totals, "weight_map": files}, indent=2, sort_keys=True)
    (drafts / MODEL_INDEX).write_text(index + "\n")
    make_durable(folder)
    for path in sorted(drafts.iterdir(), key=lambda path: path.name == MODEL_INDEX):
        replace_file(path, folder / path.name)
    drafts.rmdir()
    make_durable(folder)
    # transformers would load a single file in place of the index.
    for path in [folder / MODEL_FILE, *old]:
        if path.parent == folder:
            path.unlink(missing_ok=True)
