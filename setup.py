"""Chooses between the CPU and the CUDA build, and the requirements of each."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup

RAPIDS = "26.10.*"
REQUIREMENTS = [
    "torch>=2.11,<2.15",
    "numpy>=1.26",
    "beautifulsoup4>=4.12",
    "clevercsv>=0.8.2",
    "cloudpickle>=3",
    "pyarrow>=16",
    "safetensors>=0.5",
    "scipy>=1.13",
    "tqdm>=4.66",
]


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    names = (os.environ.get("CUDACXX", "nvcc"), f"{toolkit}/bin/nvcc")
    return next(filter(None, map(shutil.which, names)), None)


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def choose_nvcc() -> str | None:
    """The compiler for the CUDA backend, or None to build the CPU backend alone."""
    choice, nvcc = os.environ.get("WHOLESTORE_CUDA", ""), find_nvcc()
    if choice not in ("", "0", "1"):
        sys.exit(f"WHOLESTORE_CUDA must be 1 or 0, not {choice!r}")
    if choice == "1" and nvcc is None:
        sys.exit("WHOLESTORE_CUDA=1, but nvcc was not found; put it on PATH, or set CUDA_HOME")
    return nvcc if choice == "1" or (choice == "" and has_driver()) else None


def cuda_major(nvcc: str) -> str:
    text = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    match = re.search(r"release (\d+)\.(\d+)", text)
    if match is None or not (12, 8) <= (int(match[1]), int(match[2])) < (14, 0):
        sys.exit(f"{nvcc} is not CUDA 12.8 to 13; set WHOLESTORE_CUDA=0 to build without CUDA")
    return match[1]


def installed_header_folders() -> list[str]:
    specs = filter(None, map(importlib.util.find_spec, ("libraft", "librmm", "nvidia")))
    return [
        str(Path(path).parent) for spec in specs for path in spec.submodule_search_locations or ()
    ]


def main() -> None:
    build_needs, run_needs, cmake_args = [], list(REQUIREMENTS), ["-DWHOLESTORE_CUDA=OFF"]
    if nvcc := choose_nvcc():
        major = cuda_major(nvcc)
        run_needs.append(f"rmm-cu{major}=={RAPIDS}")
        headers = os.environ.get("WHOLESTORE_HEADERS")
        if not headers:
            build_needs = [f"libraft-cu{major}=={RAPIDS}"]  # it brings RMM's and cuRAND's headers
            folders = installed_header_folders()
        else:
            folders = [str(Path(folder).resolve()) for folder in headers.split(os.pathsep)]
        cmake_args = [
            "-DWHOLESTORE_CUDA=ON",
            f"-DCMAKE_CUDA_COMPILER={nvcc}",
            f"-DWHOLESTORE_HEADERS={';'.join(folders)}",
        ]
    setup(
        cmake_source_dir=".",
        cmake_args=cmake_args,
        setup_requires=build_needs,
        install_requires=run_needs,
    )


if __name__ == "__main__":
    main()
