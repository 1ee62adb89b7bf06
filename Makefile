# Each target installs what it needs into .venv, at the versions in requirements.lock.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint requirements.lock
# A TPU's chips are PCI devices of Google's with one of these ids. JAX cannot start there without the `tpu` extra.
HAS_TPU ?= $(shell for d in /sys/bus/pci/devices/*; do grep -qs 0x1ae0 $$d/vendor && grep -Es '0x00(27|56|5e|62|63|6f|76|7c|83)' $$d/device; done)
# Training refuses a GPU for which no `cuda` extra is installed, but the smoke run is small enough for the CPU.
IDLE_GPU = $(if $(wildcard $(VENV)/lib/*/site-packages/jax_cuda*),,$(wildcard /dev/nvidia0))
QUICK_COMPILES := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1

.PHONY: install install-tpu smoke test test-slow test-slow-small test-slow-large lint lock

install: $(VENV)/.dev

# The TPU compiler, on x86 Linux. The tests that compile for a TPU skip without it.
install-tpu: install
	$(INSTALL) --editable '.[tpu]'

smoke: $(VENV)/.core
	$(if $(IDLE_GPU),JAX_PLATFORMS=cpu) $(BIN)/python -m bertjax.train --config configs/smoke.py

# The quick tests spend their time compiling tiny models, which these flags shorten by over a third.
# Some tests mostly wait, so three workers keep two cores busy.
# Files go in their own order: sorted by their number of tests, the slowest would come last, with one core idle.
test: install
	XLA_FLAGS="$(QUICK_COMPILES)" $(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

test-slow: install $(if $(filter Linux,$(shell uname)),$(VENV)/.gpu-compiler)
	$(MAKE) --jobs 2 --keep-going test-slow-small test-slow-large

test-slow-small:
	XLA_FLAGS="$(QUICK_COMPILES)" $(BIN)/pytest -q -m "slow and not large" -n 2 --dist loadfile --no-loadscope-reorder

# One at a time, since two of them may not fit in memory together.
test-slow-large:
	$(BIN)/pytest -q -m large

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It leaves libtpu out, since JAX pins that itself.
lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --extra gpu-compiler \
		--no-header --no-annotate pyproject.toml --output-file requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bertjax needs Python 3.11 or newer. Name one, as in make PYTHON=python3.12. On a TPU VM, which has 3.10, run: sh launch/install.sh && .venv/bin/bertjax train --config configs/smoke.py")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.core: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable '.$(if $(HAS_TPU),[tpu])'
	@touch $@

$(VENV)/.dev: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.core

# The packages of the `gpu-compiler` extra, in a folder that only the tests that need them read. Beside the others, the
# CUDA plugin would complain of the missing driver at every start.
$(VENV)/.gpu-compiler: requirements.lock | $(BIN)/uv
	$(INSTALL) --target $(VENV)/gpu-compiler jax-cuda13-plugin nvidia-cuda-nvcc
	@touch $@
