"""`wholestore convert --like`: new data, encoded as a run's was."""

from pathlib import Path
from typing import Any

import wholestore as ws
from wholestore.apps.conversion.folder import Conversion, kept_conversion

# They say what the data means. How a file is written, as --header says, may differ.
_REPEATED = (
    *("undirected", "relabel", "columns", "weight", "fill", "no_label"),
    *("typed", "relation", "time", "time_format", "time_unit", "time_zone"),
)
_REPEATED_WITH = {"x_id": "features", "y_id": "labels"}


def conversion_of(comm: ws.Communicator, run: Path) -> Conversion:
    """Collective."""
    found = kept_conversion(comm, run)
    if found is None or found.recipe is None:
        raise ws.InvalidValueError(
            f"--like: {run} does not say how its data was encoded; it takes the --output of "
            "`wholestore train` on a folder that this release has converted"
        )
    return found


def with_options_of(run: Conversion, given: dict[str, Any]) -> dict[str, Any]:
    """The run's options stand in for those that the user has left out."""
    saved = run.recipe["options"] if run.recipe else {}
    if None not in (saved["fill"], given["fill"]) and saved["fill"] != given["fill"]:
        raise ws.InvalidValueError(
            f"the run's data had --fill {saved['fill']:g}; leave the option out"
        )
    names = [*_REPEATED, *(name for name, file in _REPEATED_WITH.items() if given[file])]
    flags = ("relabel", "typed")  # which are False unless they are given
    unset = [n for n in names if given[n] is None or (n in flags and not given[n])]
    return given | {name: saved[name] for name in unset}


def check_outcomes(objects: dict[str, Any], given: dict[str, Any], run: Conversion | None) -> None:
    """A model that has learned from earlier outcomes is far worse without them."""
    if run is None or "its delay" not in run.form or "its delay" not in objects["recipe"]["form"]:
        if given["no_outcomes"]:
            raise ws.InvalidValueError("--no-outcomes is for --like, and a target with a delay")
        return
    table = objects["target"]["table"]
    if not objects["graph"].num_nodes[f"{table}_outcomes"] and not given["no_outcomes"]:
        raise ws.InvalidValueError(
            f"--like: the run predicts from the outcomes of earlier rows, and no row of {table} "
            "has a label; keep the earlier rows with their labels, and leave only the new rows' "
            "empty. If there really are none, pass --no-outcomes"
        )


def complete(objects: dict[str, Any], given: dict[str, Any], run: Conversion | None) -> None:
    """Records the options. Like a run, it checks the encoding, and adds what labels would tell."""
    objects["recipe"]["options"] = {name: given[name] for name in (*_REPEATED, *_REPEATED_WITH)}
    if run is not None:
        if "x" not in objects and run.form.get("the shape of a node's features"):
            raise ws.InvalidValueError("--like: the run reads features; give them with --features")
        if cause := run.differs_from(objects["recipe"]["form"]):
            raise ws.InvalidValueError(f"--like: {cause}")
        objects |= {"target": run.target} if run.target else {}
        objects |= {"classes": run.classes} if run.classes else {}
