#!/usr/bin/env bash
# Gathers into .gpu-kit what ci/gpu.sh needs on an x86-64 machine with CUDA 13 and no network.
# It suits Python 3.11 to 3.14. The folder wholegraph, which holds the benchmarks' peer, can be left out.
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
  python -m pip download --quiet --no-deps --only-binary=:all: --python-version "${version:-3.11}" \
    "${platforms[@]}" --dest ".gpu-kit/$1" "${@:2}"
}
platforms=(--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64)
rapids=$(sed -n 's/^librmm//p' ci/requirements/headers.txt)
download base $(grep -E '^(librmm|rapids-logger)' ci/requirements/headers.txt) "rmm$rapids" \
  psutil safetensors
download wholegraph "libwholegraph$rapids" "pylibwholegraph$rapids"
for minor in 11 12 13 14; do version=3.$minor download by-python clevercsv regex; done
platforms=(--platform any) # or Cython would come compiled for one Python
download base cython chardet cloudpickle tqdm beautifulsoup4 soupsieve pytest-timeout pytest-xdist \
  execnet

# A rented machine may take no more than this with a job.
most=64
used=$({ git ls-files -z && find .gpu-kit -type f -print0; } | du -cm --files0-from=- | tail -n 1 | cut -f1)
echo "The checkout and the kit take $used of $most MB"
((used <= most))
