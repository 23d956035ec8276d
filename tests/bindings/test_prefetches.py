"""A loop that lost its prefetches is right, and so much slower that only this would notice."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

import wholestore.bindings

# Each form of a loop is one function, with all that it calls compiled into it.
LOOPS = [
    "CpuBackend::gather(",
    "gather_wide<",
    "CpuBackend::gather_decoded(",
    "CpuBackend::scatter(",
    "CpuBackend::scatter_add(",
    "write_in_turns<",
    "CpuBackend::pool(",
    "CpuBackend::sum_gradients(",
    "update_table<",
]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86-64 code")
def test_the_compiler_keeps_the_prefetches():
    library = Path(wholestore.bindings.__file__).with_name("libwholestore.so")
    code = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", library], text=True)
    functions = re.findall(r"^\w+ <(.*::run_with_avx\d+<.*)>:\n((?:.+\n)*)", code, re.MULTILINE)
    for loop in LOOPS:
        forms = {name: body for name, body in functions if loop in name and ".cold" not in name}
        assert forms, f"no function is named after {loop}"
        assert [name for name, body in forms.items() if "\tprefetch" not in body] == []
