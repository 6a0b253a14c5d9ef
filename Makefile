PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Development pins one torch; the package itself accepts a range.
TORCH := torch==2.13.0

.PHONY: demo test lint bench gpu-check install-check clean

demo: $(VENV)/.installed
	$(BIN)/ctrserve demo --out model_repo

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

# From the source tree, with the venv's Python if there is one and otherwise the machine's own.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "gpu-check needs a CUDA GPU that torch can use")'
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 12 tests/lookup
	$(GPU_PYTHON) -m loadtests.bench.gpu

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info[:2] in ((3, 11), (3, 12)) else "ctrserve needs Python 3.11 or 3.12: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH) -e '.[dev]'
	touch $@
