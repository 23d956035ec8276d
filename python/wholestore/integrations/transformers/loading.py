"""Loading a pretrained model, with its large embeddings as tables."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from wholestore.checks import whole_number
from wholestore.comm.communicator import Communicator, collective, job_of
from wholestore.errors import FileError, InvalidTypeError
from wholestore.formats.open import PathLike, as_path, shards_of_model
from wholestore.formats.torch_files import SafetensorsFile
from wholestore.integrations.transformers.stored_tables import StoredTable, stored_tables
from wholestore.nn.existing_model import adopt_modules, put_table
from wholestore.persist.from_files import from_files

_OPERATION = "from_pretrained"
_TABLE_OPTIONS = ("memory_type", "memory_location", "dtype", "quantize", "cache_policy", "progress")


@collective(_OPERATION)
def from_pretrained(
    comm: Communicator,
    model_class: Any,
    folder: PathLike,
    *,
    min_rows: int = 1_000_000,
    model_options: Mapping[str, Any] | None = None,
    **table_options: Any,
) -> Any:
    """Collective. `model_class.from_pretrained(folder)`, whose large embeddings are tables.

    No rank holds one of those whole. Every rank gets all the other weights, as from transformers.

    Args:
        comm: The ranks that hold the tables.
        model_class: Such as `AutoModelForCausalLM` or `GPT2LMHeadModel`.
        folder: With the config and safetensors files. Every rank must see it.
        min_rows: An embedding with fewer rows stays a tensor.
        model_options: For transformers' own `from_pretrained`, such as the model's `dtype`.
        **table_options: `memory_type`, `memory_location`, `dtype`, `quantize`, `cache_policy` and
            `progress`, as for `from_files`. Lookups give the model's dtype, whatever the table's.

    Returns:
        The model, in evaluation mode. A table that is quantized or read in place is frozen.

    Raises:
        FileError: The folder has no such files.
        InvalidValueError: The files lack an embedding's rows, or they do not fit the config.
        OutOfMemoryError: A table does not fit; a `ws.Disk` as `memory_location` holds any.

    Example:
        >>> disk = ws.Disk("scratch", memory=2**30)
        >>> model = from_pretrained(comm, AutoModelForCausalLM, "qwen", memory_location=disk)
    """
    with job_of(comm, _OPERATION).vote(_OPERATION) as vote:
        if unknown := sorted(table_options.keys() - {*_TABLE_OPTIONS}):
            raise InvalidTypeError(
                f"tables take {_TABLE_OPTIONS}; if {unknown[0]} is for transformers, pass it in "
                "model_options={...}"
            )
        folder, rows = as_path(folder), whole_number("min_rows", min_rows)
        if not (paths := shards_of_model(folder)):
            raise FileError(
                f"{folder} is no folder with config.json and model.safetensors or its index; "
                "huggingface_hub.snapshot_download gives one for a model's name"
            )
        outline, options = _outline(model_class, folder, dict(model_options or {}))
        tables = list(stored_tables(outline, paths, rows, options.get("key_mapping")))
        model = _load_around(tables, outline, folder, paths, options)
        vote.signature = str([(table.name, table.shape) for table in tables])
    for stored in tables:
        table = from_files(comm, paths, key=stored.key, scale=stored.scale, **table_options)
        blank = model.get_parameter(stored.name)
        put_table(blank.requires_grad_(not table.frozen), table)
    adopt_modules(model)
    return model


class _Blank:
    """Is read as safetensors' slices are, and gives a table's shape in one element of memory."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, everything: object) -> "_Blank":
        return self

    def to(self, **place: Any) -> torch.Tensor:
        return torch.zeros((), **place).expand(self._shape)


def _outline(model_class: Any, folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model on the meta device, and the options that its config has not taken."""
    is_auto = hasattr(model_class, "from_config")
    if not is_auto and not hasattr(model_class, "config_class"):
        raise InvalidTypeError(f"model_class must be a class of transformers, not {model_class!r}")
    kept = ("dtype", "quantization_config", "trust_remote_code")
    kept_options = {name: options.pop(name) for name in kept if name in options}
    trust = {"trust_remote_code": kept_options.get("trust_remote_code", False)} if is_auto else {}
    if (config := copy.deepcopy(options.pop("config", None))) is None:
        reader = transformers.AutoConfig if is_auto else model_class.config_class
        config, options = reader.from_pretrained(
            folder, return_unused_kwargs=True, **trust, **options
        )
        options.pop("name_or_path", None)
    with torch.device("meta"):
        outline = model_class.from_config(config, **trust) if is_auto else model_class(config)
    return outline, options | kept_options


def _load_around(
    tables: list[StoredTable], outline: Any, folder: Path, paths: list[Path], options: Any
) -> Any:
    """The model, with a blank in each table's place."""
    config, withheld = outline.config, {key for table in tables for key in table.keys}
    _keep_from_fp8(outline, tables)
    if options.get("dtype", "auto") == "auto":
        options["dtype"] = config.dtype or _first_float_dtype(paths)
    if outline.can_generate() and (folder / "generation_config.json").is_file():
        options.setdefault(
            "generation_config", transformers.GenerationConfig.from_pretrained(folder)
        )
    state: dict[str, Any] = {}
    with ExitStack() as files:
        for path in paths:
            # Linux refuses a private mapping of a file that is larger than its memory.
            file = files.enter_context(safe_open(path, "pt", backend="pread"))
            state |= {key: file.get_slice(key) for key in set(file.keys()) - withheld}
        state |= {table.name: _Blank(table.shape) for table in tables}
        model = type(outline).from_pretrained(None, config=config, state_dict=state, **options)
    model.name_or_path = model.config.name_or_path = str(folder)
    # transformers undoes these when it saves, and so a table goes back into its parts. Without the
    # list, as after it has dequantized a model, it undoes all that the model's type has.
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        used += {id(each): each for table in tables for each in table.conversions}.values()
    return model


def _keep_from_fp8(outline: Any, tables: list[StoredTable]) -> None:
    """A table gives numbers, so transformers must not scale them, now or after they are saved."""
    settings = getattr(outline.config, "quantization_config", None)
    if isinstance(settings, dict) and (endings := settings.get("modules_to_convert")):
        ours = {table.name.rpartition(".")[0] for table in tables}
        settings["modules_to_convert"] = [
            name
            for name, _ in outline.named_modules()
            if name.endswith(tuple(endings)) and name not in ours
        ]


def _first_float_dtype(paths: list[Path]) -> torch.dtype:
    """As transformers chooses one where the config has none."""
    file = SafetensorsFile(paths[0])
    dtypes = (file.source(key, single_numbers=True).dtype for key in file.keys)
    return next((d for d in dtypes if d.is_floating_point and d.itemsize > 1), torch.float32)
