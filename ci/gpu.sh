#!/usr/bin/env bash
# Builds and checks wholestore on this machine's GPUs, and writes REPORT_DIR/report.md.
# It needs `make gpu-kit` to have run, and then no network. docs/testing.md lists what else it needs.
set -uo pipefail
[ $# -eq 1 ] || { echo "usage: ci/gpu.sh REPORT_DIR" >&2; exit 2; }
mkdir -p "$1" || exit 2
report=$(realpath "$1")/report.md
cd "$(dirname "$0")/.." || exit 2

export PYTHON=${PYTHON:-python3} SCRATCH PYTHONUNBUFFERED=1
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
export PYTHONPATH=$SCRATCH/site PATH=$SCRATCH/site/cmake/data/bin:$SCRATCH/site/bin:$PATH

# WHOLESTORE_BACKEND=emulated rehearses the script where there is no GPU.
backend=${WHOLESTORE_BACKEND:-cuda}
deadline=$((SECONDS + 460))
failures=0
printf '# ci/gpu.sh on the %s backend\n\n| Step | Result | Seconds |\n|---|---|--:|\n' "$backend" \
  >"$SCRATCH/summary"
: >"$SCRATCH/details"

record() {
  echo "| $1 | $2 | $3 |" | tee -a "$SCRATCH/summary"
  cat "$SCRATCH/summary" "$SCRATCH/details" >"$report"
}

# step TITLE SECONDS COMMAND...: the report is complete after each one, whatever happens later.
step() {
  local title=$1 limit=$2 start=$SECONDS result=passed
  shift 2
  ((limit > deadline - start)) && limit=$((deadline - start))
  : >"$SCRATCH/log"
  if ((limit < 1)); then
    result="FAILED: no time was left"
  else
    timeout --kill-after=5 "$limit" "$@" >"$SCRATCH/log" 2>&1 </dev/null
    case $? in
      0) ;;
      124 | 137) result="FAILED: stopped after $limit s" ;;
      *) result=FAILED ;;
    esac
  fi
  [ "$result" = passed ] || failures=$((failures + 1))
  printf '\n## %s\n\n```\n%s\n```\n' "$title" "$(tail -n 300 "$SCRATCH/log")" >>"$SCRATCH/details"
  record "$title" "$result" $((SECONDS - start))
}

build() {
  set -e
  [ -d .gpu-kit ] || { echo "run 'make gpu-kit' first, where there is a network"; exit 1; }
  "$PYTHON" -m pip install -q --no-index --no-deps --no-compile --target "$SCRATCH/site" .gpu-kit/*.whl
  mkdir "$SCRATCH/headers"
  tar -xzf .gpu-kit/headers.tar.gz -C "$SCRATCH/headers"
  tar -c -C python --exclude='*.so' wholestore | tar -x -C "$SCRATCH/site"
  cmake -G Ninja -B "$SCRATCH/build" -DWHOLESTORE_CUDA=ON -DWHOLESTORE_HEADERS="$SCRATCH/headers" \
    -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" -DCMAKE_INSTALL_PREFIX="$SCRATCH/site" \
    -DPython_EXECUTABLE="$("$PYTHON" -c 'import sys; print(sys.executable)')"
  cmake --build "$SCRATCH/build" --target install | tail -n 60
  exit "${PIPESTATUS[0]}"
}
export -f build

gpus=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')
visible=${CUDA_VISIBLE_DEVICES:-0}
one_card=(env "CUDA_VISIBLE_DEVICES=${visible%%,*}")
suite=("$PYTHON" -m pytest -q --tb=short --maxfail=8 -p no:cacheprovider "--backends=$backend")

step "Machine" 10 sh -c 'nvidia-smi && nvidia-smi topo -m; nvcc --version'
step "Build" 150 bash -c build
step "Contract suite, one rank" 70 "${one_card[@]}" "${suite[@]}" tests/contract --max-ranks=1
step "Benchmarks" 70 "${one_card[@]}" "$PYTHON" -m benchmarks --gpu
step "Full exchange through a one-rank NCCL group" 70 "${one_card[@]}" "${suite[@]}" \
  tests/contract --max-ranks=1 --loop-back -k "distributed-on-cuda or test_exchange"
if command -v compute-sanitizer >/dev/null; then
  # Without its cache, each of torch's tensors is an allocation with bounds of its own.
  step "compute-sanitizer" 90 "${one_card[@]}" PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no \
    "${suite[@]}" tests/contract --max-ranks=1 --loop-back -k "distributed-on-cuda"
else
  record "compute-sanitizer" "skipped: not installed" 0
fi
step "Doctor" 40 "$PYTHON" -m wholestore doctor
step "Training" 60 "$PYTHON" -m wholestore train --memory-location cuda --train-embedding --json
step "Training at the shape of ogbn-products: host, cached, GPU, and with a CPU rank" 120 \
  "${one_card[@]}" "$PYTHON" -m benchmarks gpu_trainer
step "A GPU rank beside a CPU rank, and on a served copy" 60 "${one_card[@]}" "${suite[@]}" \
  tests/test_balance.py tests/test_sharing.py --max-ranks=2 -k "unsplit or attached_job or outlive"
if ((gpus > 1)); then
  step "Contract suite, two GPUs" 100 "${suite[@]}" tests/contract --max-ranks=2 \
    -k "not $backend-1 and not on-cpu"
else
  record "Contract suite, two GPUs" "skipped: $gpus visible" 0
fi
step "Contract suite, ranks that share the card" 240 "${one_card[@]}" "${suite[@]}" \
  tests/contract tests/test_same_on_any_layout.py -k "not $backend-1"

echo "$failures steps failed; see $report"
((failures == 0))
