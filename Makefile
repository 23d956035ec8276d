# Each target does its own set-up, in .venv and build.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint ci/requirements/constraints.txt
HEADERS := $(CURDIR)/build/headers
CONFIGURE := cmake -G Ninja -DWHOLESTORE_PYTHON=OFF -DWHOLESTORE_STRICT=ON -DWHOLESTORE_HEADERS=$(HEADERS)
NATIVE := $(shell find cpp/include cpp/src python/wholestore/bindings -type f -regex '.*\.\([ch]pp\|cuh?\|pyx\|pxd\)')
CXX_FILES := $(shell find benchmarks cpp examples python/wholestore/bindings -type f -regex '.*\.\([ch]pp\|cuh?\)')
TORCH ?= 2.11.0
SIMULATED := WHOLESTORE_SIMULATOR_TORCH=$(CURDIR)/build/torch-$(TORCH) ci/simulated.sh
DEMO := $(BIN)/wholestore train --ranks 2 --epochs 10 --batch-size 256
# Tests often wait, so one more runs than CI has cores. OpenMP's idle threads must then not spin.
JOBS ?= 3
PYTEST := env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) --dist=worksteal
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-cpp test-cuda-build test-installs test-cuda12 test-aarch64 test-avx512 test-conda
.PHONY: demo-simulated test-simulated test-simulated-briefly simulator cuda-torch
.PHONY: cpu-wheel fuzz actionlint
.PHONY: emulator lint format docs record-api bench gpu-kit clean

demo: .venv/installed
	$(DEMO)

demo-simulated: simulator
	@echo "This runs on two simulated GPUs, so its times mean nothing."
	$(SIMULATED) $(DEMO) --memory-location cuda --json

test: .venv/installed .venv/torchrec emulator
	$(PYTEST) $(ARGS)

ON_ONE_GPU := WHOLESTORE_SIMULATOR_GPUS=1 $(SIMULATED) $(PYTEST) --backends=cuda --max-ranks=1
ON_TWO_GPUS := WHOLESTORE_SIMULATOR_GPUS=2 $(SIMULATED) $(PYTEST) --backends=cuda

test-simulated: simulator
	$(ON_ONE_GPU) -m on_ranks $(ARGS)
	$(ON_TWO_GPUS) --min-ranks=2 $(ARGS)

test-simulated-briefly: simulator
	$(ON_TWO_GPUS) --max-ranks=2 --cases=2 -m on_ranks --ignore=tests/simulator $(ARGS)
	$(ON_TWO_GPUS) --dist=loadfile tests/simulator

cuda-torch: build/torch-$(TORCH)/installed

simulator: .venv/installed .venv/torchrec emulator cuda-torch
	cmake --build build/emulator --target simulator

emulator: .venv/test .venv/installed build/headers/installed
	$(CONFIGURE) -B build/emulator -DWHOLESTORE_EMULATOR=ON \
		-DWHOLESTORE_BUILT_CORE=$(CURDIR)/python/wholestore/bindings/libwholestore.so
	cmake --build build/emulator

# Needs doctest, which is doctest-dev on Debian.
test-cpp: .venv/test build/headers/installed
	$(CONFIGURE) -B build/sanitized -DWHOLESTORE_TESTS=ON -DWHOLESTORE_SANITIZE=address,undefined
	cmake --build build/sanitized
	ctest --test-dir build/sanitized --output-on-failure

# Needs nvcc, and no GPU.
test-cuda-build: .venv/installed .venv/test build/headers/installed
	WHOLESTORE_HEADERS=$(HEADERS) ci/cuda_wheel.sh dist

cpu-wheel: .venv/installed .venv/test
	ci/wheel.sh cpu dist/cpu

SECONDS_EACH ?= 60
fuzz: .venv/installed .venv/fuzz
	for target in manifests arrays greetings requests; do \
		PYTHONPATH=tests $(BIN)/python -m fuzz.run $$target $(SECONDS_EACH) || exit; done

# Needs micromamba.
actionlint: build/actionlint
	PATH=$(CURDIR)/build/actionlint/bin:$$PATH actionlint

build/actionlint:
	micromamba create -y -p $(CURDIR)/$@ -c conda-forge actionlint shellcheck

# The next five are too slow for CI. Run them before a release.
TORCHES := build/torch-2.11.0 build/torch-2.14.1
test-installs: cpu-wheel test-cuda-build $(TORCHES:=/installed)
	ci/fresh_installs.sh dist $(TORCHES)

# Needs micromamba. RAFT's headers come as they do for a user, through setup.py.
test-cuda12: .venv/installed .venv/test build/cuda12
	CUDACXX=$(CURDIR)/build/cuda12/bin/nvcc ci/cuda_wheel.sh dist/cuda12

# Needs g++-aarch64-linux-gnu, qemu-user and doctest-dev, as Debian calls them.
test-aarch64: .venv/test build/headers/installed
	$(CONFIGURE) -B build/aarch64 -DWHOLESTORE_TESTS=ON --toolchain cmake/aarch64-linux-gnu.cmake
	cmake --build build/aarch64
	ctest --test-dir build/aarch64 --output-on-failure

# Needs bochs, bochs-term, bochsbios and vgabios, as Debian calls them.
test-avx512:
	ci/avx512.sh build/avx512

test-conda:
	ci/conda_package.sh dist/conda

# Needs doxygen.
docs: .venv/installed .venv/docs .venv/torchrec
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	@echo "The manual starts at build/site/docs/index.html"

lint: .venv/installed .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/lint
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

record-api: .venv/installed .venv/torchrec
	$(BIN)/python -m tests.test_public_api

# pyg-lib and DGL need environments of their own, and so micromamba. A quick run goes without.
PEERS := $(if $(findstring --quick,$(ARGS)),,$(if $(shell command -v micromamba),build/peers/pyg build/peers/dgl))
bench: .venv/installed .venv/bench .venv/torchrec $(PEERS)
	$(BIN)/python -m benchmarks --out build/bench$(findstring -quick,$(ARGS)) $(ARGS)

build/peers/pyg:
	micromamba create -y -p $(CURDIR)/$@ -c conda-forge python=3.11 'pyg-lib=0.4.0=cpu*' 'pytorch=2.7.1=cpu*' pytorch_geometric

build/peers/dgl:
	micromamba create -y -p $(CURDIR)/$@ -c conda-forge dgl=2.2.1 'pytorch=2.3.1=cpu*' 'torchdata<0.10'

gpu-kit: .venv/created build/headers/installed
	ci/gpu_kit.sh $(HEADERS)

clean:
	rm -rf .venv .gpu-kit build dist python/*.egg-info python/wholestore/bindings/*.so
	rm -rf python/wholestore/include python/wholestore/share

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	touch $@

.venv/test .venv/lint .venv/bench .venv/docs .venv/fuzz: .venv/%: ci/requirements/%.txt .venv/created
	$(PIP) --requirement $<
	touch $@

.venv/torchrec: ci/requirements/torchrec.txt .venv/test
	$(PIP) --no-deps --requirement $<
	touch $@

# A CUDA build takes its headers from the small set, and only a machine with a driver makes one.
.venv/installed: .venv/created pyproject.toml setup.py cpp/CMakeLists.txt $(NATIVE) \
		$(if $(shell command -v nvidia-smi)$(filter 1,$(WHOLESTORE_CUDA)),build/headers/installed)
	@echo "Building wholestore and installing its requirements. The first time takes a few minutes."
	WHOLESTORE_HEADERS=$$(ls -d $(HEADERS) 2>/dev/null) $(PIP) --editable '.[train]'
	touch $@

# A CUDA build of torch, 5 GB, which ci/simulated.sh puts in front of the one in .venv.
build/torch-%/installed: | .venv/created
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target $(@D) torch==$*
	touch $@

build/cuda12:
	micromamba create -y -p $(CURDIR)/$@ -c conda-forge cuda-nvcc-impl=12.8 cuda-cudart-static=12.8 cuda-driver-dev=12.8

build/headers/installed: ci/requirements/headers.txt | .venv/created
	$(PIP) --no-deps --upgrade --target $(HEADERS) --requirement $<
	touch $@
