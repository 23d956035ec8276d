#!/usr/bin/env bash
# Builds wholestore, runs one part of its checks on this machine's GPUs, and writes REPORT_DIR/PART.md,
# with all the output in PART.log. A part ends within 10 minutes. It needs `make gpu-kit` to have
# run, and then no network. Under ci/simulated.sh it is a rehearsal, with few tests and tiny sizes.
# docs/testing.md describes the parts, and lists what else they need.
set -uo pipefail
part=${2:-first}
if [ $# -lt 1 ] || [ $# -gt 2 ] || [[ ! $part =~ ^(first|speed|ranks|preemption|sweep|cards)$ ]]; then
  echo "usage: ci/gpu.sh REPORT_DIR|--list [first|speed|ranks|preemption|sweep|cards]" >&2
  exit 2
fi
export PYTHON=${PYTHON:-python3} SCRATCH
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT

if [ "$1" = --list ]; then
  step() { echo "$1 $2"; }
else
  mkdir -p "$1" || exit 2
  report=$(realpath "$1")/$part
  source "$(dirname "$0")/gpu_steps.sh"
fi
cd "$(dirname "$0")/.." || exit 2

# PYTHONFAULTHANDLER makes a process that is stopped with SIGABRT show where its threads were.
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1 TQDM_DISABLE=1
export PYTHONPATH=$SCRATCH/site${PYTHONPATH:+:$PYTHONPATH} PATH=$SCRATCH/site/bin:$PATH
unset PYTHONDONTWRITEBYTECODE
ulimit -c 0

suite=("$PYTHON" -m pytest -q --tb=short --early-failures --no-summary -p no:cacheprovider
  --backends=cuda)
benchmark=("$PYTHON" -m benchmarks)
train=("$PYTHON" -m wholestore train --epochs 10 --batch-size 256 --memory-location cuda --json)
peer=$SCRATCH/peer
machine="this machine's GPUs"
sample=()
slowness=1
stops=20
if [ -n "${WHOLESTORE_SIMULATOR_BACKEND:-}" ]; then
  machine="the simulated GPU, where times and ratios mean nothing"
  sample=(--one-in=40)
  slowness=10
  stops=2
  benchmark+=(--quick)
  train+=(--epochs 1)
  peer=$PWD/python/wholestore/compat/shim # so that the lines which call WholeGraph run
  export CUDAARCHS=90 PYTHONPATH=$PWD/tests/support/site:$PYTHONPATH
fi
suite+=("--timeout=$((90 * slowness))")
with_peer=(env "PYTHONPATH=$PYTHONPATH:$peer")

# The restarts watch the card's free memory, so nothing runs beside them.
restarts=tests/comm/test_restarts.py
fronts=(tests/integrations/test_pyg.py tests/test_tracing.py tests/compat)

# in_parallel RANKS OPTION...: the suite on all cores, in jobs of about so many ranks.
in_parallel() {
  local workers=$(($(nproc) / $1))
  OMP_NUM_THREADS=1 "${suite[@]}" "${sample[@]}" "--ignore=$restarts" \
    "--numprocesses=$((workers > 0 ? workers : 1))" --dist=worksteal "${@:2}"
}

install_kit() {
  [ -d .gpu-kit/base ] || { echo "run 'make gpu-kit' first, where there is a network"; return 1; }
  local install=("$PYTHON" -m pip install -q --no-index --no-deps --no-compile --target)
  "${install[@]}" "$SCRATCH/site" .gpu-kit/base/*.whl --find-links .gpu-kit/by-python \
    clevercsv regex || return
  # Apart, so that only the steps that ask for WholeGraph find it.
  [ ! -d .gpu-kit/wholegraph ] || "${install[@]}" "$SCRATCH/peer" .gpu-kit/wholegraph/*.whl
  mkdir "$SCRATCH/headers" &&
    tar -xzf .gpu-kit/base/headers.tar.gz -C "$SCRATCH/headers" &&
    tar -c -C python --exclude='*.so' wholestore | tar -x -C "$SCRATCH/site"
}

# build [NAME=VALUE...]: with these launch parameters of cpp/src/cuda/tuning.cuh.
build() {
  cmake -G Ninja -B "$SCRATCH/build" --log-level=warning -DWHOLESTORE_CUDA=ON \
    -DWHOLESTORE_HEADERS="$SCRATCH/headers" -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" \
    -DCMAKE_INSTALL_PREFIX="$SCRATCH/site" -DCMAKE_INSTALL_MESSAGE=NEVER \
    -DCMAKE_CUDA_FLAGS="${*/#/-DWHOLESTORE_}" \
    -DPython_EXECUTABLE="$("$PYTHON" -c 'import sys; print(sys.executable)')" &&
    cmake --build "$SCRATCH/build" --target install -- --quiet
}

prepare() {
  nvidia-smi && nvidia-smi topo -m
  nvcc --version && cmake --version && install_kit || return
  # A new machine reads these slowly, so it does that beside the build.
  "$PYTHON" -c 'import torch, scipy.stats, torch_geometric; print("torch", torch.__version__)' &
  build && wait $!
}

sweep_with() { build $1 && on_one_card "${benchmark[@]}" gpu_sweep; }

on_one_card() {
  local visible=${CUDA_VISIBLE_DEVICES:-0}
  CUDA_VISIBLE_DEVICES=${visible%%,*} "$@"
}

# Without its cache, each of torch's tensors is an allocation with bounds of its own.
sanitize() {
  if [ -n "${WHOLESTORE_SIMULATOR_BACKEND:-}" ]; then
    echo "The simulated GPU checks addresses itself."
  elif command -v compute-sanitizer >/dev/null; then
    suite=(compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no
      "${suite[@]}")
  else
    echo "compute-sanitizer is not installed" && return 1
  fi
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 on_one_card in_parallel 2 -m on_ranks --max-ranks=1 --cases=1 \
    -k "on-cuda"
}

part_first() {
  step 110 "The suite on one rank" on_one_card in_parallel 1 -m on_ranks --max-ranks=1
  step 80 "Gather, Adam and sampling" on_one_card "${benchmark[@]}" \
    gpu_gather gpu_training gpu_sampling
  step 80 "PyG, tracing and the WholeGraph layer, on up to two ranks" on_one_card in_parallel 2 \
    --max-ranks=2 "${fronts[@]}"
  step 40 "Training" "${train[@]}"
  step 20 "Doctor" "$PYTHON" -m wholestore doctor
  step 40 "Restarts, one rank" on_one_card "${suite[@]}" "$restarts" --max-ranks=1
  step 70 "compute-sanitizer" sanitize
}

part_speed() {
  step 140 "Gather, Adam and sampling, beside WholeGraph" on_one_card "${with_peer[@]}" \
    "${benchmark[@]}" gpu_gather gpu_training gpu_sampling
  step 100 "Writes, small calls, the packed and the captured step, keys and search" \
    on_one_card "${benchmark[@]}" gpu_writes gpu_small gpu_recommender gpu_keyed
  step 200 "Training at the shape of ogbn-products: host, cached, GPU, and with a CPU rank" \
    on_one_card "${benchmark[@]}" gpu_trainer
}

part_ranks() {
  step 230 "The suite on ranks that share the card" on_one_card in_parallel 3 -m on_ranks \
    --min-ranks=2
  step 150 "The tests that start their own ranks, such as a GPU rank beside a CPU rank" \
    on_one_card in_parallel 3 -m "not on_ranks" tests/apps tests/loading tests/persist \
    tests/test_same_on_any_layout.py
  step 60 "Restarts, two ranks" on_one_card "${suite[@]}" "$restarts"
}

part_preemption() {
  step 440 "SIGTERM at random moments of training, on two ranks" "$PYTHON" ci/preempt.py "$stops" \
    --ranks 2 --epochs 6 --batch-size 256 --memory-location cuda
}

# Words bear only on gather and scatter, and gradients and update threads only on Adam, so one build
# tries one of each.
part_sweep() {
  local parameters
  step 20 "Launch parameters: the defaults" sweep_with ""
  for parameters in \
    "WORDS_PER_THREAD=8 GRADIENTS_IN_FLIGHT=8" \
    "WORDS_PER_THREAD=2 UPDATE_THREADS=1024" \
    "BLOCK_THREADS=128" \
    "BLOCK_THREADS=512 UPDATE_THREADS=1024" \
    "MOST_BLOCKS=2048" \
    "MOST_BLOCKS=256"; do
    step 70 "Launch parameters: $parameters" sweep_with "$parameters"
    ((slowness == 1)) || break # one more build is rehearsal enough
  done
}

two_cards() { "$PYTHON" -c 'import sys, torch; sys.exit(torch.cuda.device_count() < 2)'; }

part_cards() {
  step 10 "There are several GPUs" two_cards || return
  step 170 "The suite on two GPUs" in_parallel 2 -m on_ranks --max-ranks=2 --min-ranks=2
  step 150 "Each memory type on all GPUs, beside WholeGraph" "${with_peer[@]}" \
    "${benchmark[@]}" gpu_cards
  step 40 "Training on two GPUs" "${train[@]}" --ranks 2
  step 70 "Restarts, two GPUs" "${suite[@]}" "$restarts"
}

step 130 "Build" prepare && "part_$part"
[ "$1" = --list ] || conclude
