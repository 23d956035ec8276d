"""Runs the code of the README, the manual and examples/. CONTRIBUTING.md has the conventions."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import wholestore as ws
from wholestore.apps.cli.main import main, make_parser

ROOT = Path(__file__).parents[1]
PAGES = sorted((*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))
BLOCK = re.compile(r"^(?: *<!-- ([^\n]*) -->\n+)?( *)```(\w*)[^\n]*\n(.*?)^\2```$", re.M | re.S)


def blocks(page, *languages):
    """Each block's mark, and its code, after as many empty lines as keep the page's numbering."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        mark, indent, language, code = block.groups()
        if language in languages:
            lines_before = text.count("\n", 0, block.start(4))
            yield mark or "", "\n" * lines_before + re.sub(f"(?m)^{indent}", "", code)


def marked(page, wanted):
    return [code for mark, code in blocks(page, "python", "py") if mark == wanted]


def each(paths):
    paths = list(paths)
    return pytest.mark.parametrize("path", paths, ids=[str(p.relative_to(ROOT)) for p in paths])


def is_shown(printed, shown):
    """`...` stands for any text. A decimal may be off by 3% or 0.03, as processors differ."""
    parts = re.split(r"(\.\.\.|\d+\.\d+)", shown.strip())
    gaps = [".*?" if gap == "..." else r"(\d+\.\d+)" for gap in parts[1::2]]
    pattern = "".join(re.escape(t) + gap for t, gap in zip(parts[::2], [*gaps, ""], strict=True))
    match = re.fullmatch(pattern, printed.strip(), re.S)
    decimals = [float(gap) for gap in parts[1::2] if gap != "..."]
    return bool(match) and [*map(float, match.groups())] == pytest.approx(decimals, 0.03, 0.03)


def run_commands(code, comm):
    for program, *arguments in filter(None, map(shlex.split, code.splitlines())):
        if program == "wholestore":
            assert main(arguments) == 0
        else:
            assert program == "head"
            comm.barrier()
            print(*Path(arguments[1]).read_text().splitlines()[: -int(arguments[0])], sep="\n")


def names_given_to(page):
    """A tutorial is typed into an empty file, so it must show its imports."""
    imported = {} if page.stem.startswith("tutorial") else {"torch": torch, "ws": ws}
    return {"__name__": "__main__", **imported}


@each(page for page in PAGES if marked(page, ""))
@pytest.mark.backends("cpu")
def test_a_page_runs_on_two_ranks(comm, path, tmp_path):
    names = names_given_to(path)
    setup = ROOT / "tests/manual" / f"{path.stem}.py"
    with contextlib.chdir(tmp_path), contextlib.ExitStack() as cleanup:
        cleanup.callback(ws.finalize)
        if setup.exists():
            names["cleanup"] = cleanup
            exec(compile(setup.read_text(), setup, "exec"), names)
        python, printed = set(blocks(path, "python", "py")), ""
        for mark, code in blocks(path, "python", "py", "sh", "text"):
            comm = names["comm"] = ws.init(device="cpu")  # the block before may have finalized
            comm.barrier()
            if mark == "output" and comm.rank == 0:
                assert is_shown(printed, code), f"it printed:\n{printed}"
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                if mark == "run":
                    run_commands(code, comm)
                elif (mark, code) in python and mark in ("", "rank 0" * (comm.rank == 0)):
                    exec(compile(code, path, "exec"), names)
            printed = stream.getvalue()


@each(page for page in PAGES if marked(page, "one process"))
def test_a_page_runs_in_one_process(path, tmp_path):
    names = names_given_to(path)
    with contextlib.chdir(tmp_path), contextlib.ExitStack() as cleanup:
        cleanup.callback(ws.finalize)
        for code in marked(path, "one process"):
            exec(compile(code, path, "exec"), names)


@each(PAGES)
def test_what_is_not_run_says_why_and_is_well_formed(path):
    for mark, code in blocks(path, "python", "py"):
        assert re.fullmatch("|rank 0|one process|not run: .+", mark), (
            f"{path}: unknown mark {mark!r}"
        )
        compile(code, path, "exec")
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for _, code in blocks(path, "sh"):
        for line in code.replace("\\\n", " ").splitlines():
            if command := re.search(r"(?:^|-m )wholestore (.*?)(?: [|>&].*)?$", line):
                make_parser().parse_args(shlex.split(command[1], comments=True))
            if command := re.match(r"make ([\w-]+)", line):
                assert command[1] in targets


def test_blocks_are_found_with_their_marks_and_lines(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```{toctree}\n```\n```python\na\n```\n"
        "- item\n\n  <!-- one process -->\n  ```python\n  b\n  ```\n"
    )
    assert list(blocks(page, "python")) == [
        ("", "\n" * 3 + "a\n"),
        ("one process", "\n" * 9 + "b\n"),
    ]


def test_output_may_differ_only_in_gaps_and_last_digits():
    shown = "2 ranks in ... s\nloss 0.50"
    assert is_shown("2 ranks in 17.2 s\nloss 0.52\n", shown)
    for printed in ("3 ranks in 1 s\nloss 0.50", "2 ranks in 1 s\nloss 0.60", f"{shown} more"):
        assert not is_shown(printed, shown)


def examples_without_a_test():
    tests = "".join(test.read_text() for test in ROOT.glob("tests/**/test_*.py"))
    examples = sorted(ROOT.glob("examples/**/*.py"))
    return [path for path in examples if str(path.relative_to(ROOT / "examples")) not in tests]


@each(examples_without_a_test())
@pytest.mark.backends("cpu")
def test_an_example_runs_on_two_ranks(comm, path, tmp_path):
    with contextlib.chdir(tmp_path), mock.patch.object(sys, "argv", [str(path)]):
        runpy.run_path(str(path), run_name="__main__")


READ_DATA = (
    "baskets",
    "f1db",
    "f1db_top3",
    "knowledge_graph",
    "node2vec",
    "online_retail",
    "two_towers",
)
WRITE_FILES = "lightgcn", "ngram_language_model", "recommender", "run_exported", "tied_gpt2"


@pytest.mark.parametrize("name", [*READ_DATA, *WRITE_FILES])
def test_an_example_says_what_it_needs(name, tmp_path, monkeypatch, capsys):
    def complaint(*arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        assert stopped.value.code
        return f"{stopped.value}{capsys.readouterr().err}"

    if package := {"two_towers": "faiss", "ngram_language_model": "peft"}.get(name):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WHOLESTORE_DATA", raising=False)
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert f"{name}.py " in complaint()
    if name in READ_DATA:
        assert "docs/datasets.md" in complaint("missing", *["out"] * (name == "f1db_top3"))
