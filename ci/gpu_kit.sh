#!/usr/bin/env bash
# Gathers into .gpu-kit what ci/gpu.sh needs on an x86-64 machine with CUDA 13 and no network.
# Every wheel in it suits any Python from 3.11 on.
set -euo pipefail
headers=$1
cd "$(dirname "$0")/.."
rm -rf .gpu-kit
mkdir .gpu-kit

tar -czf .gpu-kit/headers.tar.gz -C "$headers" --exclude=libraft/include/rapids \
  libraft/include librmm/include rapids_logger/include \
  $(cd "$headers" && echo nvidia/cu13/include/curand*.h)

download() {
  python -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.11 \
    --dest .gpu-kit "$@"
}
download --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
  $(grep -E '^(librmm|rapids-logger)' ci/requirements/headers.txt) \
  "$(sed -n 's/^librmm/rmm/p' ci/requirements/headers.txt)" 'cmake>=4' ninja
download --platform any cython cloudpickle tqdm pytest-timeout

megabytes=$(du -sm .gpu-kit | cut -f1)
echo ".gpu-kit holds $megabytes MB"
[ "$megabytes" -lt 60 ]
