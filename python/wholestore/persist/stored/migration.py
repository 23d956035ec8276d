"""What release 0.1 stored in another shape than today's."""

from typing import Any

from wholestore.persist.stored.values import decode

_ID_LAYOUTS = (("int64", 1), ("uint8", 2))  # the dtype and the dimensions of integers, and of text


def with_ids_in_graph(objects: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """A manifest's objects. The typed folders of that release hold ids only beside their graph."""
    if not _is_typed_folder_without_ids(objects, arrays):
        return objects
    pairs = [*objects["graph"]["value"]["dict"], ["original_ids", objects["ids"]["value"]]]
    return objects | {"graph": objects["graph"] | {"value": {"dict": pairs}}}


def _is_typed_folder_without_ids(objects: dict[str, Any], arrays: dict[str, Any]) -> bool:
    """A user's own checkpoint may have the same names, but hardly the same shape."""
    kinds = [objects.get(name, {}).get("kind") for name in ("graph", "x", "ids")]
    if kinds != ["hetero_graph", "value", "value"]:
        return False

    def rows_of_ids(tag: str, array: str) -> tuple[int] | None:
        dtype, shape = arrays[array]["dtype"], arrays[array]["shape"]
        return (shape[0],) if tag == "table" and (dtype, len(shape)) in _ID_LAYOUTS else None

    graph, ids = (decode(objects[name]["value"], rows_of_ids) for name in ("graph", "ids"))
    types = list(graph["edges"])
    return (
        "original_ids" not in graph
        and types[1::2] == [(target, f"rev_{name}", source) for source, name, target in types[::2]]
        and isinstance(ids, dict)
        and all(rows == (graph["num_nodes"].get(name, -1),) for name, rows in ids.items())
    )
