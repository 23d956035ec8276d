"""What a converted folder says of its ids, target and encodings, and the copy that a run keeps."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wholestore as ws
from wholestore.apps.collectives import from_all
from wholestore.comm.communicator import job_of
from wholestore.graph.graph import topology_of
from wholestore.graph.original_ids import ids_of_nodes, search
from wholestore.persist.stored.manifest import NAME, Manifest

SPLITS = ("train_idx", "val_idx", "test_idx")
KINDS = ("classes", "numbers", "labels")  # of targets
KEPT = "conversion"  # the checkpoint in a run's folder

_PLAIN = ""  # the node type of a plain graph, as it is stored
_OF_FEATURES = ("the shape of a node's features", "the features")  # how their names in a form begin
_DESCRIBING = ("ids", "target", "classes", "recipe")


@dataclass(frozen=True)
class Conversion:
    """A plain graph's one node type is None.

    The recipe's "form" is all that a model depends on, by names that a message can show. Its
    "options" are those that `convert --like` repeats. Folders of earlier releases have no recipe.
    """

    ids: dict[str | None, ws.WholeTensor] = field(default_factory=dict)
    target: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    recipe: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """What the labels are: "classes", "numbers", or several "labels" for each node."""
        return str(self.target.get("kind", "classes"))

    @property
    def form(self) -> dict[str, Any]:
        return dict(self.recipe["form"]) if self.recipe else {}

    @property
    def reads_features(self) -> bool:
        return not self.recipe or self.recipe.get("reads_features", True)

    def without_features(self) -> "Conversion":
        """For a run that learns a row for each node, and so needs no features in new data."""
        if self.recipe is None:
            return self
        form = _without_features(self.form)
        return replace(self, recipe=self.recipe | {"form": form, "reads_features": False})

    def differs_from(self, form: dict[str, Any]) -> str | None:
        """How a run's form does from that of new data, in what its model reads."""
        return first_difference(self.form, form if self.reads_features else _without_features(form))


def _without_features(form: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in form.items() if not name.startswith(_OF_FEATURES)}


def names_in(folder: Path) -> list[str]:
    """Those of a checkpoint's objects; none if the folder holds no checkpoint."""
    return list(Manifest.read(folder).objects) if (folder / NAME).exists() else []


def has_label(labels: torch.Tensor) -> torch.Tensor:
    """A row without one is -1 among classes, and NaN among numbers."""
    rows = labels.reshape(len(labels), labels.shape[1:].numel())
    return (rows[:, 0] >= 0) if labels.dtype == torch.int64 else rows.isnan().any(1).logical_not()


def read_conversion(comm: ws.Communicator, folder: Path | None, graph: object = None) -> Conversion:
    """Collective. A plain `graph` holds its ids itself."""
    found: dict[str, Any] = {}
    if folder is not None:
        with job_of(comm, "convert").vote("reading the conversion"):
            names = [name for name in _DESCRIBING if name in names_in(folder)]
        found = ws.open(comm, folder, names=names)
    ids = {kind or None: table for kind, table in found.pop("ids", {}).items()}
    if (
        isinstance(graph, ws.Graph)
        and (table := topology_of(graph).nodes[0].original_ids) is not None
    ):
        ids[None] = table
    return Conversion(ids, **found)


def keep_conversion(comm: ws.Communicator, conversion: Conversion, run: Path) -> None:
    """Collective."""
    ids = {kind or _PLAIN: table for kind, table in conversion.ids.items()}
    ws.save(run / KEPT, vars(conversion) | {"ids": ids}, comm=comm)


def kept_conversion(comm: ws.Communicator, run: Path) -> Conversion | None:
    """Collective. None for a run of an earlier release."""
    kept = any(from_all(comm, (run / KEPT / NAME).exists()))
    return read_conversion(comm, run / KEPT) if kept else None


def difference(trained: Conversion, now: Conversion) -> str | None:
    """Why a model of the one would misread the other. Nodes, edges and labels may differ."""
    if (trained.recipe is None) != (now.recipe is None):
        if now.recipe is None:
            return "it does not say how it was encoded; make it with `wholestore convert --like`"
        return "the run does not say how its data was encoded; give it that data, or train again"
    cause = trained.differs_from(now.form)
    return cause and f"{cause}; make it with `wholestore convert --like`"


def first_difference(trained: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name in trained | now:
        if (old := trained.get(name)) != (new := now.get(name)):
            return f"it differs from the run's data in {name}: {_brief(new)}, not {_brief(old)}"
    return None


def trained_nodes(
    trained: Conversion, now: Conversion, node_type: str | None, nodes: np.ndarray
) -> np.ndarray:
    """Collective. The run's node that has the original id of each of `nodes`, or -1."""
    old, new = trained.ids.get(node_type), now.ids.get(node_type)
    ids = np.asarray(nodes) if new is None else ids_of_nodes(new, nodes)
    if old is not None and old.dtype == torch.uint8:
        return search(old, ids.astype(str))
    whole = np.ones(len(ids), bool)
    if ids.dtype.kind == "U":  # one new id that is a word has made words of all
        numbers = [_as_integer(text) for text in ids.tolist()]
        whole = np.array([number is not None for number in numbers], bool)
        ids = np.array([number or 0 for number in numbers], np.int64)
    return np.where(whole, ids if old is None else search(old, ids), -1)


def _as_integer(text: str) -> int | None:
    number = int(text) if text.removeprefix("-").isdecimal() else None
    return number if number is not None and str(number) == text and abs(number) < 2**63 else None


def _brief(value: object) -> str:
    text = "none" if value is None else str(value)
    return text if len(text) <= 200 else f"{text[:197]}..."


def refuse_other_checkpoint(folder: Path, names: Collection[str]) -> None:
    """`names` are those that an earlier conversion of this kind may have saved."""
    try:
        held = names_in(folder)
    except ws.WholeStoreError:
        return  # the save will say what is in its way
    if not set(held) <= set(names):
        raise ws.InvalidValueError(f"{folder} holds a checkpoint of {held}; choose another folder")
