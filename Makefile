PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Development pins one torch; the package itself accepts a range.
TORCH := torch==2.13.0
# Packages are installed without bytecode. Unless it is kept, every process that a test starts
# spends seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick kernels lint bench bench-store gpu-bundle gpu-check unpack-bundle \
	cluster-check install-check locks

demo: $(VENV)/.installed
	$(BIN)/ctrserve demo --out model_repo

# More workers than two cores can run at once, since tests of servers spend much time waiting.
test: $(VENV)/.installed
	$(MAKE) --no-print-directory -j 2 lint kernels
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

# Otherwise every worker and server of a first test run would compile the common ones at once.
kernels: $(VENV)/.installed
	$(BIN)/python -c 'from embedding_backend.precompile import precompile; precompile([4, 8, 16])'
	$(BIN)/python -m serving.compiler.library

test-quick: lint
	$(BIN)/pytest -n 2 --dist loadfile -m 'not server'

# What gpu-check needs on a machine that has torch but no network. See docs/gpu-check.md.
BUNDLE := gpu-bundle
BUNDLE_PYTHON ?= 3.12
gpu-bundle: $(VENV)/.installed
	$(BIN)/python -m loadtests.gpu_check.bundle $(BUNDLE) --python $(BUNDLE_PYTHON)

# From the source tree: with the bundle if there is one, else the venv, else the machine's Python.
BUNDLE_VENV := build/gpu-venv
ifneq ($(wildcard $(BUNDLE)),)
GPU_PYTHON := $(BUNDLE_VENV)/bin/python
gpu-check: unpack-bundle
else
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
endif
DEVICE := cuda
REPORT := report/gpu-check.md
SECTIONS :=
gpu-check:
	$(GPU_PYTHON) -m loadtests.gpu_check --device $(DEVICE) --report '$(REPORT)' $(SECTIONS)

unpack-bundle:
	$(PYTHON) -m loadtests.gpu_check.unpack $(BUNDLE) $(BUNDLE_VENV)

# Set CTRSERVE_REFERENCE_DATA to add the real Criteo ids to the hit-rate table.
BENCHMARKS ?= lookup hit_rate in_process serving scaling ranking logs strings
bench: $(VENV)/.peers
	for name in $(BENCHMARKS); do $(BIN)/python -m loadtests.bench.$$name || exit; done

# On a cluster of its own, on loopback; or on yours, if CTRSERVE_STORE is set.
PRIMARIES ?= 3
bench-store: $(VENV)/.installed
	$(BIN)/python -m loadtests.bench.placement
	$(if $(CTRSERVE_STORE),,$(BIN)/python -m tests.support.valkey $(PRIMARIES)) $(BIN)/python -m loadtests.bench.store

# Runs the demo and the load tests outside the checkout, installed from a built wheel and from a git URL.
install-check: $(VENV)/.installed
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$work" . >/dev/null; \
	for source in "file://$$(echo "$$work"/*.whl)" "git+file://$(CURDIR)"; do \
		$(PYTHON) -m venv --clear "$$work/venv"; \
		"$$work/venv/bin/pip" install --quiet --no-compile $(TORCH) "$$source"; \
		(cd "$$work" && venv/bin/ctrserve demo --out repo); \
		"$$work/venv/bin/pip" install --quiet --no-compile "ctrserve[loadtest] @ $$source"; \
		$(BIN)/python -m tests.support.installed "$$work"; \
	done

# On the cluster of the current KUBECONFIG, in a namespace of its own. See docs/deployment.md.
cluster-check:
	$(PYTHON) -m loadtests.cluster --image '$(IMAGE)' --s3-url '$(S3_URL)' \
		--s3-endpoint '$(S3_ENDPOINT)' --storage-class '$(STORAGE_CLASS)'

# The image's packages. Versions stay as they are where they can; UPGRADE=--upgrade takes the newest.
LOCK = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --only-binary :all: \
	--no-annotate --custom-compile-command 'make locks' $(UPGRADE)
IMAGE_NEEDS := pyproject.toml --extra loadtest --extra s3 --extra valkey
locks: $(VENV)/.installed
	echo hatchling | $(LOCK) - -o locks/build.txt
	echo onnxruntime | $(LOCK) - $(IMAGE_NEEDS) --excludes locks/cpu.excludes -o locks/cpu.txt
	echo $(TORCH) | $(LOCK) - $(IMAGE_NEEDS) --excludes locks/cuda.excludes -o locks/cuda.txt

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

# TorchRec asks for FBGEMM's CUDA build by name, and OpenVINO for its telemetry. So the peers go in
# without their dependencies.
$(VENV)/.peers: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0 libcachesim==0.3.5 openvino==2026.5.1
	$(BIN)/pip install --quiet $(TORCH) 'numpy<2' tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath
	touch $@
