#!/usr/bin/env bash
# Builds the CUDA wheel from an sdist, with warnings and register spills as errors. Then installs
# it outside the checkout, and trains with it. It needs nvcc, and no GPU.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python -m pip install --quiet build
WHOLESTORE_CUDA=1 CMAKE_ARGS=-DWHOLESTORE_STRICT=ON python -m build --outdir "$scratch" \
  >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }

cd "$scratch"
python -m pip install --quiet --no-deps --target site ./*.whl
export PYTHONPATH=$scratch/site
python - <<'PYTHON'
import ctypes, importlib.metadata, os
from wholestore.runtime.cuda import CUDA_LIBRARY

assert CUDA_LIBRARY.is_relative_to(os.environ["PYTHONPATH"]), CUDA_LIBRARY
assert ctypes.CDLL(str(CUDA_LIBRARY)).wholestore_open_gpu
assert any(need.startswith("rmm-cu") for need in importlib.metadata.requires("wholestore"))
assert not list(CUDA_LIBRARY.parent.glob("*emulat*"))
PYTHON
python -m wholestore train --ranks 2 --epochs 1 --json
