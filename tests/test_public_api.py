"""Compares the public names and signatures with public_api.txt. `make record-api` updates it."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from docs.conf import MADE_FOR_THE_USER, public_modules

ROOT = Path(__file__).parents[1]
RECORD = Path(__file__).with_name("public_api.txt")
PROTOCOLS = ("bytes", "call", "enter", "exit", "getitem", "iter", "len", "next", "setitem")


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "wholestore"


def describe_call(name, function):
    """Each option has lines of its own, so that a new one changes no old line."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    options = [p for p in parameters if p.default is not p.empty and p.kind != p.POSITIONAL_ONLY]
    others = [p for p in parameters if p not in options or p.kind != p.KEYWORD_ONLY]
    yield f"{name}{inspect.Signature(others)}"
    for end, parameter in enumerate(others):
        if parameter in options:  # the call of a program that was written before it came
            rest = [p for p in others[end:] if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
            yield f"{name}{inspect.Signature(others[:end] + rest)}"
    yield from (f"{name}(..., {option})" for option in options)


def describe_class(name, kind):
    yield name
    for base in kind.__mro__[1:]:
        if issubclass(base, Exception) or base.__name__ in ("Module", "Optimizer"):
            yield f"{name} < {base.__name__}"
    ours = list(filter(is_ours, kind.__mro__))
    if name not in MADE_FOR_THE_USER and any({"__init__", "__new__"} & {*vars(b)} for b in ours):
        yield from describe_call(name, kind)
    for member in {member for b in ours for member in (*vars(b), *inspect.get_annotations(b))}:
        if not member.startswith("_") or member in (f"__{word}__" for word in PROTOCOLS):
            yield from describe(f"{name}.{member}", getattr(kind, member, None))


def describe(name, value):
    if inspect.isclass(value):
        return describe_class(name, value)
    return describe_call(name, value) if inspect.isroutine(value) else [name]


def public_api():
    return {
        line
        for module in map(importlib.import_module, public_modules())
        for name in module.__all__
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    }


def recorded():
    return set(RECORD.read_text().splitlines())


def may_go(line, manual, changelog):
    """Whether users were never shown the line's name, or the newest version has a step for it."""
    name = re.match(r"(?:.*\(\.\.\., |[\w.]*\.)(\w+)", line)[1]
    steps = changelog.split("\n## ")[1].partition("\n### Upgrading")[2]
    shown, stepped = (
        re.search(rf"\b{name}\b", " ".join(re.findall(r"```.*?```|`.*?`", text, re.S)))
        for text in (manual, steps)
    )
    return bool(stepped or not shown)


def promised():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    manual, changelog = "".join(map(Path.read_text, pages)), (ROOT / "CHANGELOG.md").read_text()
    return {line for line in recorded() - public_api() if not may_go(line, manual, changelog)}


@pytest.mark.real_gpu("torch is not the one that TorchRec was built for")
def test_nothing_public_is_gone_or_changed():
    assert not sorted(recorded() - public_api()), (
        "these break users' programs; if they gain by it, give the upgrade step in CHANGELOG.md, "
        "and run `make record-api`"
    )


@pytest.mark.real_gpu("torch is not the one that TorchRec was built for")
def test_everything_public_is_recorded():
    assert not sorted(public_api() - recorded()), "if these are to stay, run `make record-api`"


def test_only_a_new_option_keeps_the_old_lines():
    old = set(describe("f", lambda a, b=1, *, c=2: None))
    assert old < set(describe("f", lambda a, b=1, *, d=3, c=2: None))
    for broken in (
        lambda b, a=1, *, c=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, b=1, *, c=2, needed: None,
    ):
        assert old - set(describe("f", broken))


def test_a_line_goes_only_with_an_upgrade_step_or_unseen():
    manual = "Call `t.gather(ids, out=rows)` to scatter."
    changelog = "# Changelog\n## 2\n`gather`\n### Upgrading\n`out=`\n## 1\n### Upgrading\n`gather`"
    assert not may_go("wholestore.WholeTensor.gather(ids)", manual, changelog)
    assert may_go("wholestore.WholeTensor.gather(..., out=None)", manual, changelog)
    assert may_go("wholestore.WholeTensor.scatter(values, ids)", manual, changelog)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(promised() | public_api())))
