PYTHON ?= python3
# The peer in the benchmarks, jitr, needs Python 3.12. PYENV_VERSION below finds it under pyenv.
PEER_PYTHON ?= python3.12
BIN := .venv/bin
INSTALLED := .venv/installed
# One thread for each worker, in NumPy and in child processes too. Tests of threading ask for their own.
WORKERS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal
FROM ?= wheel

.PHONY: install demo docs pictures lint test test-lowest test-slow test-devices test-sanitizers install-check ci gpu-check
.PHONY: calibration compile-cuda

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(shell find cuda_ext -type f)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/torchcal demo

# The pages keep the tree's layout, so that one relative link serves both the site and the plain Markdown.
docs: $(INSTALLED)
	rm -rf build/pages && mkdir -p build/pages
	tar -c --exclude=__pycache__ README.md CHANGELOG.md configs docs recipes torchcal/examples/README.md | tar -xC build/pages
	mv build/pages/docs/site.yml build/mkdocs.yml
	cd build && ../$(BIN)/zensical build --strict --clean
	@echo "Open build/site/index.html"

pictures: $(INSTALLED)
	$(BIN)/python scripts/run_pages.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(INSTALLED)
	$(PYTEST)

LOWEST := .venv-lowest

# If PYTHON has a torch, that one is tested.
$(LOWEST)/installed: pyproject.toml constraints.txt $(shell find cuda_ext -type f)
	test -x $(LOWEST)/bin/pip || $(PYTHON) -m venv --system-site-packages $(LOWEST)
	$(LOWEST)/bin/python -c "import torch" 2>/dev/null || $(LOWEST)/bin/pip install --quiet --constraint constraints.txt torch
	$(LOWEST)/bin/python scripts/lowest_versions.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt --editable ".[dev]"
	touch $@

test-lowest: $(LOWEST)/installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest --numprocesses $(WORKERS) --dist worksteal

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-devices: $(INSTALLED)
	$(PYTEST) tests/devices --device pretend

test-sanitizers: $(INSTALLED)
	$(PYTEST) tests/ops -m sanitizers

calibration: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m calibration $(ARGS)
	$(if $(ARGS),,$(if $(TORCHCAL_REFERENCE),OMP_NUM_THREADS=1 $(BIN)/python benchmarks/held_out_experiments.py $(ENTRIES)))

install-check: $(INSTALLED)
	scripts/install_check.sh $(BIN)/python $(FROM)

# In an environment of its own, since its CUDA runtime would replace that of a torch for GPUs.
NVCC := .venv-nvcc/nvidia/cu13/bin/nvcc
KERNELS := $(patsubst cuda_ext/%/cuda.cu,build/cuda/%.o,$(wildcard cuda_ext/*/cuda.cu))

$(NVCC): | $(INSTALLED)
	$(BIN)/pip install --quiet --target .venv-nvcc "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"

build/cuda/%.o: cuda_ext/%/cuda.cu $(shell find cuda_ext -name '*.h') | $(NVCC)
	mkdir -p $(@D)
	$(NVCC) -std=c++17 -Icuda_ext --Werror all-warnings -c $< -o $@ \
		-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90

compile-cuda: $(KERNELS)

ci: lint docs test test-devices test-sanitizers compile-cuda install-check

gpu-check: $(INSTALLED)
	$(BIN)/python scripts/gpu_check.py $(ARGS)

BENCHMARKS := $(addprefix bench-,conditional covariance cryoem families global_potential hierarchies optical_model \
	overhead reactions samplers sequential smoothing transformation)
JITR := .venv-jitr/bin/python
ENTRIES ?= $(or $(TORCHCAL_REFERENCE),$(error Set TORCHCAL_REFERENCE, or ENTRIES to EXFOR entries))/reactions/exfor_nucleon_elastic.tar.xz

.PHONY: bench $(BENCHMARKS)
# Timings need the machine to themselves.
.NOTPARALLEL:

bench: $(BENCHMARKS)

$(BENCHMARKS): bench-%: .venv/bench-installed
	$(BIN)/python benchmarks/$*.py $(OPTIONS) $(ARGS)

bench-global_potential bench-optical_model bench-samplers: .venv-jitr/installed
bench-global_potential: OPTIONS = $(ENTRIES) --peer $(JITR)
bench-hierarchies: OPTIONS = $(POSTERIORS)
bench-optical_model: OPTIONS = --peer $(JITR)
bench-sequential: OPTIONS = $(if $(TORCHCAL_REFERENCE),--data $(TORCHCAL_REFERENCE)/posteriors/lotka_volterra.json)
bench-samplers: OPTIONS = --jitr $(JITR)

.venv/bench-installed: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	touch $@

.venv-jitr/installed:
	PYENV_VERSION=3.12 $(PEER_PYTHON) -m venv .venv-jitr
	.venv-jitr/bin/pip install --quiet jitr==3.0.1 emcee==3.1.6 dynesty
	touch $@
