#!/usr/bin/env bash
# Installs what ci/cuda_wheel.sh left in DIST_DIR, and the last commit by its git URL, each into a
# new environment outside the checkout, and trains there. The wheel meets each further torch release.
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: ci/fresh_installs.sh DIST_DIR [TORCH_RELEASE...]" >&2; exit 2; }
checkout=$(realpath "$(dirname "$0")/..")
dist=$(realpath "$1")
shift
pinned=$(sed -n 's/^torch==//p' "$checkout/ci/requirements/constraints.txt")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# try BUILD URL TORCH_RELEASE
try() {
  echo "$2"
  python -m venv --clear env
  WHOLESTORE_CUDA=0 env/bin/pip install --quiet "torch==$3" "wholestore[train] @ $2"
  PATH=$scratch/env/bin:$PATH python "$checkout/ci/check_installed.py" "$1"
}

try cpu "file://$(ls "$dist"/*.tar.gz)" "$pinned"
try cpu "git+file://localhost$checkout" "$pinned"
for release in "$pinned" "$@"; do
  try cuda "file://$(ls "$dist"/*.whl)" "$release"
done
