#!/usr/bin/env bash
# Builds conda's CPU package into OUT_DIR, installs it in a new environment, and trains there.
# It needs micromamba.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: ci/conda_package.sh OUT_DIR" >&2; exit 2; }
checkout=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

create() { micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"; }

create "$scratch/tools" rattler-build
WHOLESTORE_VERSION=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$checkout/python/wholestore/__init__.py") \
  tools/bin/rattler-build build --recipe "$checkout/conda/recipe" --channel conda-forge \
  --variant cuda_compiler_version=None --variant python=3.12 --output-dir "$out"

create "$scratch/env" --channel "$out" wholestore python=3.12 pytorch-cpu pytorch_geometric
micromamba run --prefix "$scratch/env" python "$checkout/ci/check_installed.py" cpu
