#!/usr/bin/env bash
# Builds an sdist, and the CUDA wheel from it, into OUT_DIR. Warnings and register spills are errors.
# Then checks the kernels' PTX, installs the wheel outside the checkout, beside this Python's torch,
# trains with it, and compiles the example kernel against it. It needs nvcc, and no GPU.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: ci/cuda_wheel.sh OUT_DIR" >&2; exit 2; }
checkout=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

quietly() { "$@" >log 2>&1 || { cat log; exit 1; }; }

WHOLESTORE_CUDA=1 CMAKE_ARGS="-DWHOLESTORE_STRICT=ON -DWHOLESTORE_PTX_DIR=$scratch/ptx" \
  quietly python -m build --outdir dist "$checkout"
python "$checkout/ci/check_ptx.py" ptx
mkdir -p "$out"
rm -f "$out"/wholestore-*
cp dist/* "$out"

quietly python -m pip install --no-deps --target site dist/*.whl
PYTHONPATH=$scratch/site PATH=$scratch/site/bin:$PATH python "$checkout/ci/check_installed.py" cuda

quietly cmake -S "$checkout/examples/own_kernel" -B kernel -DON_A_GPU=ON -DCMAKE_PREFIX_PATH="$scratch/site"
quietly cmake --build kernel
