# Each target sets up what it needs in .venv, from a C++20 compiler and Python 3.11.

PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := $(CURDIR)/.venv/bin
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')

# Without these, libtpu asks a cloud metadata server for its settings whenever something loads it.
export TPU_SKIP_MDS_QUERY := 1
export JAX_PLATFORMS := cpu
export PATH := $(BIN):$(PATH)

.PHONY: build demo test test-long test-install sweep benchmark lint tidy format

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements-%.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r $<
	touch $@

.venv/built: .venv/dev.installed $(NATIVE) CMakeLists.txt pyproject.toml
	@echo "Building the C++ core, which takes about five minutes on two cores the first time."
	$(BIN)/pip install --quiet --no-build-isolation --no-deps -Cbuild-dir=build/editable --editable .
	touch $@

build: .venv/built

demo: build
	$(BIN)/python examples/finetune_gpt2.py

test: build
	$(BIN)/pytest -n 2 --dist worksteal -m "not long"

test-long: build
	$(BIN)/pytest -n 2 --dist worksteal -m long

test-install:
	PYTHON=$(PYTHON) tests/install.sh

sweep: build
	cd tests && $(BIN)/python -m sweep --page ../docs/ops.md

benchmark: build .venv/lint.installed
	$(BIN)/python benchmarks/timing.py mlp,llama,bert,resnet jax cpu tpu-debug tpu-strict tpu-fused

lint: build .venv/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# clang-tidy cannot read GCC's precompiled headers, so it gets a configuration without them.
tidy: .venv/dev.installed .venv/lint.installed
	$(BIN)/cmake -S . -B build/tidy -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	find csrc -name '*.cpp' | xargs -P $$(nproc) -n 1 $(BIN)/clang-tidy --quiet -p build/tidy

format: .venv/lint.installed
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)
