"""Write one table of a checkpoint to an .npy file, a part at a time."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch

import wholestore as ws
from wholestore.device.host import as_bytes, host_empty
from wholestore.filesystem import replacing
from wholestore.formats.source import naming
from wholestore.persist.stored.manifest import Manifest
from wholestore.progress import ProgressBar
from wholestore.table.front.create import rows_per_chunk


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="the checkpoint's folder")
    parser.add_argument("name", metavar="NAME", help="a table or an embedding, as `inspect` lists")
    parser.add_argument("out", type=Path, metavar="OUT.npy")


def run(options: argparse.Namespace) -> None:
    manifest, out = Manifest.read(options.path), options.out
    if out.suffix != ".npy":
        raise ws.InvalidValueError(f"the file to write must end in .npy, and {out} does not")
    array = next(
        (n for n in (options.name, f"{options.name}.weight") if n in manifest.arrays), None
    )
    if array is None:
        listed = ", ".join(list(manifest.arrays)[:20])
        raise ws.InvalidValueError(
            f"{options.path} has no table {options.name!r}; it holds {listed}"
        )
    for file in manifest.files_of([array]):
        manifest.data.verify(file)
    saved = manifest.array(array)
    dtype, shape, written = saved.dtype, saved.shape, _numpy_dtype(saved.dtype)

    with naming(out), replacing(out) as draft:
        _write(manifest, array, written, draft)
    widened = "" if written == dtype else f", since NumPy has no {dtype}"
    print(f"Wrote {array} to {out} as {list(shape)} of {written}{widened}.")


def _numpy_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype itself if NumPy has it, and otherwise one that holds its values exactly."""
    for candidate in (dtype, torch.complex64 if dtype.is_complex else torch.float32):
        try:
            torch.zeros(dtype.itemsize, dtype=torch.uint8).view(dtype).to(candidate).numpy()
        except (TypeError, RuntimeError):
            continue
        return candidate
    raise ws.InvalidTypeError(f"NumPy has no dtype for {dtype}; read the safetensors files instead")


def _write(manifest: Manifest, array: str, written: torch.dtype, path: Path) -> None:
    saved = manifest.array(array)
    dtype, shape = saved.dtype, saved.shape
    rows, *row_shape = shape or (1,)
    step = rows_per_chunk(math.prod(row_shape) * written.itemsize)
    descr = torch.empty(0, dtype=written).numpy().dtype.str
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": descr, "fortran_order": False, "shape": shape}
        )
        firsts = range(0, rows, step)
        for first in ProgressBar(firsts, desc=f"exporting {array}", unit="part", delay=1):
            part = host_empty((min(step, rows - first), *row_shape), dtype)
            saved.read(first, part)
            file.write(as_bytes(part.to(written)).numpy().data)
