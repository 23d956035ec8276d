"""Nested state as JSON, with its arrays set aside. Nothing is pickled."""

import base64
import json
import math
import re
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.torch_version import TorchVersion

from wholestore._torch import layer_versions, set_layer_versions
from wholestore.errors import InvalidTypeError, InvalidValueError
from wholestore.table.front.arguments import as_tensor
from wholestore.table.front.dtensors import is_dtensor
from wholestore.table.front.shard_tensor import ShardTensor
from wholestore.table.front.whole_tensor import WholeTensor

Array = WholeTensor | torch.Tensor
GetArray = Callable[[str, str], Any]  # gives an array, by its tag and its name

ARRAY_TAGS = ("table", "tensor", "ndarray")
MAX_NESTING = 100  # so that Python's recursion limit leaves every reader room

_SURROGATE = re.compile("[\ud800-\udfff]")


def _to_base64(data: Any) -> str:
    return base64.b64encode(data).decode()


def _text_to_base64(text: str) -> str:
    return _to_base64(text.encode(errors="surrogatepass"))


def _text_from_base64(content: str) -> str:
    return base64.b64decode(content).decode(errors="surrogatepass")


class _Scalar(NamedTuple):
    type: type
    to_json: Callable[[Any], Any]
    from_json: Callable[[Any], Any]


# A value has the first tag whose type it is an instance of.
_SCALARS = {
    "numpy_str": _Scalar(np.str_, _text_to_base64, lambda c: np.str_(_text_from_base64(c))),
    "numpy_bytes": _Scalar(np.bytes_, _to_base64, lambda c: np.bytes_(base64.b64decode(c))),
    "torch_version": _Scalar(TorchVersion, str, TorchVersion),
    "str": _Scalar(str, _text_to_base64, _text_from_base64),
    "int": _Scalar(int, hex, lambda content: int(content, 16)),
    "float_bits": _Scalar(
        float,
        lambda value: struct.pack(">d", value).hex(),
        lambda content: struct.unpack(">d", bytes.fromhex(content))[0],
    ),
    "complex": _Scalar(
        complex,
        lambda value: struct.pack(">dd", value.real, value.imag).hex(),
        lambda content: complex(*struct.unpack(">dd", bytes.fromhex(content))),
    ),
    "bytes": _Scalar(bytes, _to_base64, base64.b64decode),
    "bytearray": _Scalar(bytearray, _to_base64, lambda c: bytearray(base64.b64decode(c))),
}
_SEQUENCES: dict[str, type] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, type] = {
    "counter": Counter,
    "ordered_dict": OrderedDict,
    "default_dict": defaultdict,
    "dict": dict,
}
_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict, Counter)
}


class Encoder:
    """Adds the arrays of what it encodes to `arrays`, under their dotted names.

    If it is `exact`, it refuses what `decode` would not give back as it was. Otherwise a subclass
    counts as its base. Only state that is `shared` by all ranks may hold DTensors.
    """

    def __init__(self, arrays: dict[str, Array], exact: bool, shared: bool) -> None:
        self._arrays, self._exact, self._shared = arrays, exact, shared

    def encode(self, value: Any, name: str, depth: int = 0) -> Any:
        if _stands_for_itself(value):
            return value
        if isinstance(value, WholeTensor | ShardTensor):
            return self._set_aside("table", getattr(value, "table", value), name)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, name)
        if isinstance(value, np.ndarray):
            self._require(value, np.ndarray, name)
            return self._ndarray(value, name)
        if isinstance(value, np.generic) and not isinstance(value, str | bytes):
            dtype = _dtype_text(value.dtype, name)
            self._require(value, np.dtype(dtype).type, name)
            return {"numpy_scalar": [dtype, _to_base64(value.tobytes())]}
        for tag, scalar in _SCALARS.items():
            if isinstance(value, scalar.type):
                self._require(value, scalar.type, name)
                return {tag: scalar.to_json(value)}
        if not isinstance(value, (Mapping, list, *_SEQUENCES.values())):
            raise InvalidTypeError(
                f"{name} is a {type(value).__name__}, which cannot be saved without pickle; a "
                "checkpoint takes tables, tensors, arrays, numbers, strings, and lists and dicts "
                "of them"
            )
        if depth == MAX_NESTING:
            raise InvalidValueError(
                f"{name:.60}... holds itself, or is nested more than {MAX_NESTING} deep; flatten it"
            )
        if isinstance(value, Mapping):
            return self._mapping(value, name, depth + 1)
        return self._sequence(value, name, depth + 1)

    def _sequence(self, value: Any, name: str, depth: int) -> Any:
        tag = next((tag for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), "")
        self._require(value, _SEQUENCES.get(tag, list), name)
        items = [self.encode(item, f"{name}.{index}", depth) for index, item in enumerate(value)]
        if isinstance(value, set | frozenset):  # whose order differs between processes
            items.sort(key=json.dumps)
        return {tag: items} if tag else items

    def _mapping(self, value: Mapping[Any, Any], name: str, depth: int) -> Any:
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        self._require(value, _MAPPINGS[tag], name)
        pairs = [
            [self.encode(key, name, depth), self.encode(item, f"{name}.{_label(key)}", depth)]
            for key, item in value.items()
        ]
        node: dict[str, Any] = {tag: pairs}
        if isinstance(value, defaultdict):
            names = [known for known, kind in _FACTORIES.items() if kind is value.default_factory]
            if self._exact and not names:
                raise InvalidTypeError(
                    f"{name} is a defaultdict of {value.default_factory!r}, which cannot be saved "
                    "without pickle; convert it to a dict"
                )
            node["factory"] = next(iter(names), None)
        if (versions := layer_versions(value)) is not None:
            node["metadata"] = self.encode(versions, name, depth)
        return node

    def _tensor(self, value: torch.Tensor, name: str) -> Any:
        if self._shared and is_dtensor(value):
            return self._set_aside("tensor", value.detach(), name)
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise InvalidTypeError(
                f"{name} is a {type(value).__name__}, which may hold only this rank's part; save "
                "FSDP's model or optimizer itself, or use torch.distributed.checkpoint"
            )
        flags = {"parameter": type(value) is not torch.Tensor, "requires_grad": value.requires_grad}
        node = self._set_aside("tensor", as_tensor(name, value), name)
        return node | {flag: True for flag, is_set in flags.items() if is_set}

    def _ndarray(self, value: np.ndarray, name: str) -> Any:
        dtype = value.dtype
        if dtype.isnative and dtype.char in "?bhilqBHILefdFD":
            return self._set_aside("ndarray", as_tensor(name, value), name)
        text = _dtype_text(dtype, name)
        raw = np.asarray(value, order="C")[..., None].view(np.uint8)
        return self._set_aside("ndarray", as_tensor(name, raw), name) | {"dtype": text}

    def _set_aside(self, tag: str, array: Array, name: str) -> dict[str, Any]:
        name = name.encode(errors="backslashreplace").decode()
        while name in self._arrays or name == "__metadata__":  # as in every format version
            name += "~"
        self._arrays[name] = array
        return {tag: name}

    def _require(self, value: object, base: type, name: str) -> None:
        if self._exact and type(value) is not base:
            raise InvalidTypeError(
                f"{name} is a {type(value).__name__}, which would load as a plain "
                f"{base.__name__}, since nothing is pickled; convert it to one"
            )


def _stands_for_itself(value: Any) -> bool:
    """Whether every reader of JSON gives it back."""
    if type(value) is str:
        return not _SURROGATE.search(value)
    if type(value) is int:
        return value.bit_length() <= 64
    return value is None or type(value) is bool or (type(value) is float and math.isfinite(value))


def _label(key: object) -> str:
    try:
        return f"{key}"
    except ValueError:  # an int of thousands of digits
        return "key"


def _dtype_text(dtype: np.dtype, name: str) -> str:
    if dtype.kind not in "biufcmMSUV" or not dtype.itemsize or np.dtype(dtype.str) != dtype:
        raise InvalidTypeError(
            f"{name} has the dtype {dtype}, which cannot be saved; pass a list, or an array for "
            "each field"
        )
    return dtype.char if dtype.isnative and dtype.char in "qQ" else dtype.str  # types of their own


def decode(node: Any, fetch: GetArray) -> Any:
    """`fetch` may give anything in an array's place, such as its name."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    tag, content = _tagged(node)
    if tag in _SCALARS:
        return _SCALARS[tag].from_json(content)
    if tag == "float":  # of format versions 1 and 2
        return float(content)
    if tag == "numpy_scalar":
        return np.frombuffer(base64.b64decode(content[1]), content[0]).copy()[0]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([decode(item, fetch) for item in content])
    if tag not in _MAPPINGS:
        return _as_it_was(fetch(tag, content), node)
    mapping = _MAPPINGS[tag]()
    for key, item in content:
        mapping[decode(key, fetch)] = decode(item, fetch)
    if "factory" in node:
        mapping.default_factory = _FACTORIES[node["factory"]]
    if "metadata" in node and tag != "dict":
        set_layer_versions(mapping, decode(node["metadata"], fetch))
    return mapping


def _as_it_was(array: Any, node: dict[str, Any]) -> Any:
    if isinstance(array, np.ndarray) and "dtype" in node:
        return array.reshape(-1).view(node["dtype"]).reshape(array.shape[:-1])
    if isinstance(array, torch.Tensor) and "parameter" in node:
        return torch.nn.Parameter(array, "requires_grad" in node)
    if isinstance(array, torch.Tensor) and "requires_grad" in node:
        return array.detach().requires_grad_()
    return array


def arrays_in(node: Any, in_modules: bool = True) -> Iterator[tuple[str, str]]:
    """The tag and the name of each array, perhaps without those in a module's state dict."""
    if isinstance(node, dict) and (in_modules or "metadata" not in node):
        tag, node = _tagged(node)
        if tag in ARRAY_TAGS:
            yield tag, node
    for item in node if isinstance(node, list) else ():
        yield from arrays_in(item, in_modules)


def renamed(node: Any, names: Mapping[str, str]) -> Any:
    """A copy in which the arrays that are in `names` have their new names."""
    if isinstance(node, list):
        return [renamed(item, names) for item in node]
    if not isinstance(node, dict):
        return node
    tag, content = _tagged(node)
    new = names.get(content, content) if tag in ARRAY_TAGS else renamed(content, names)
    return node | {tag: new}


def _tagged(node: dict[str, Any]) -> tuple[str, Any]:
    beside = ("metadata", "factory", "dtype", "parameter", "requires_grad")
    return next((tag, content) for tag, content in node.items() if tag not in beside)
