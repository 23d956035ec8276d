"""List what a checkpoint holds, and verify every file of it."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.checks import size_text
from wholestore.persist.stored.manifest import Manifest, copies
from wholestore.persist.stored.values import arrays_in, decode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="the checkpoint's folder")


def run(options: argparse.Namespace) -> None:
    manifest = Manifest.read(options.path)
    for name, entry in manifest.objects.items():
        by_rank = copies(entry)
        for rank, copy in enumerate(by_rank):
            _list(manifest, f"{name} of rank {rank}" if len(by_rank) > 1 else name, copy)

    damage = []
    for file in manifest.files:
        try:
            manifest.data.verify(file)
        except ws.WholeStoreError as error:
            damage.append(str(error))
    if damage:
        raise ws.InvalidValueError(
            "\n".join([f"{len(damage)} of {len(manifest.files)} files failed:", *damage])
        )
    size = sum(entry["bytes"] for entry in manifest.files.values())
    print(f"All checksums match: {size_text(size)} in {len(manifest.files)} files.")


def _list(manifest: Manifest, title: str, entry: dict[str, Any]) -> None:
    arrays, shown = list(arrays_in(entry["value"])), ""
    if entry["kind"] == "value" and not arrays:
        with suppress(ValueError):  # Python prints no int of thousands of digits
            shown = f" = {decode(entry['value'], lambda tag, array: array)!r:.80}"
    print(f"{title}: {entry['kind']}{shown}".encode(errors="backslashreplace").decode())
    for tag, array in arrays:
        print(f"  {array}: {tag} of {_describe(manifest, array)}")


def _describe(manifest: Manifest, array: str) -> str:
    entry = manifest.arrays[array]
    text = f"{entry['dtype']}, {entry['shape']}"
    if "codec" in entry:
        text = f"float32 quantized to {entry['codec']['name']}, {list(manifest.array(array).shape)}"
    if "keyed" in entry:
        text += f", by the keys in {entry['keyed']['held']['arrays']['keys']}"
    changed = sum(change["count"] for change in entry.get("changes", ()))
    return text + f", with {changed:,} changes of rows" * bool(changed)
