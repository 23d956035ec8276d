#!/usr/bin/env bash
# Gathers into .gpu-kit what ci/gpu.sh needs on an x86-64 machine with CUDA 13 and no network.
# Every wheel in it suits any Python from 3.11 on. Only base is always needed: cmake is for a machine
# without CMake 4 and Ninja, and wholegraph is the benchmarks' peer.
set -euo pipefail
headers=$1
cd "$(dirname "$0")/.."
rm -rf .gpu-kit
mkdir -p .gpu-kit/base

tar -czf .gpu-kit/base/headers.tar.gz -C "$headers" --exclude=libraft/include/rapids \
  libraft/include librmm/include rapids_logger/include \
  $(cd "$headers" && echo nvidia/cu13/include/curand*.h)

# download FOLDER REQUIREMENT...
download() {
  python -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.11 \
    "${platforms[@]}" --dest ".gpu-kit/$1" "${@:2}"
}
platforms=(--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64)
rapids=$(sed -n 's/^librmm//p' ci/requirements/headers.txt)
download base $(grep -E '^(librmm|rapids-logger)' ci/requirements/headers.txt) "rmm$rapids" \
  psutil safetensors
download cmake 'cmake>=4' ninja
download wholegraph "libwholegraph$rapids" "pylibwholegraph$rapids"
platforms=(--platform any) # or Cython would come compiled for one Python
download base cython cloudpickle tqdm pytest-timeout

du -sm .gpu-kit/*
for extra in cmake wholegraph; do
  [ "$(du -smc .gpu-kit/base ".gpu-kit/$extra" | tail -n 1 | cut -f1)" -lt 60 ]
done
