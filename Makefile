PYTHON ?= python3
# The two ends of the supported range. By default these Pythons come from conda-forge.
NEWEST_PYTHON ?= .tools/python-3.15/bin/python
OLDEST_PYTHON ?= .tools/python-3.10/bin/python
UV := .tools/uv/bin/uv
BIN := .venv/bin
USER_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: setup native demo test test-integration test-ends test-oldest test-newest test-cuda test-gpu test-pytorch test-models sanitize lint bench chaos chaos-resume soak protos snapshot

setup: .venv/ready
	@$(BIN)/python hatch_build.py

# Compiles the C files, if any has changed.
native:
	@$(BIN)/python hatch_build.py

.venv/ready: pyproject.toml requirements-dev.txt requirements-test.txt
	@$(PYTHON) -c 'import sys; sys.exit("t" in sys.abiflags and "shmd does not support free-threaded Python")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	touch $@

# Both ends have PyPI's torch, a CUDA build of over 5 GB, which uv installs much faster than pip.
# $(1) is the Python and $(2) the list of requirements.
define install-end
	test -x $(@D)/bin/python || $(1) -m venv $(@D)
	$(UV) pip install --quiet --python $(@D) --upgrade --requirements $(2) --editable .
	touch $@
endef

.venv-cuda/ready: pyproject.toml requirements-newest.txt requirements-test.txt | $(UV) $(NEWEST_PYTHON)
	$(call install-end,$(NEWEST_PYTHON),requirements-newest.txt)

.venv-oldest/ready: pyproject.toml requirements-oldest.txt requirements-test.txt | $(UV) $(OLDEST_PYTHON)
	$(call install-end,$(OLDEST_PYTHON),requirements-oldest.txt)

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/python -m pip install --quiet uv==0.14.0

.tools/python-%/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/python-$* --channel conda-forge python=$*

.venv/bench-ready: .venv/ready requirements-bench.txt
	$(BIN)/python -m pip install --quiet -r requirements-bench.txt
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

# Tests spend much of their time waiting, so it takes three at once to keep two cores busy. Files go
# in order of name, because xdist's own order leaves those with one long test to the end.
test: setup
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder \
		-m "not cuda and not integration" $(ARGS)

# Whole programs, which are slow to start: ours, earlier releases, frameworks, systemd and Slurm.
test-integration: setup
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m "integration and not cuda" $(ARGS)

# The examples and each feature's main test, at both ends of the supported range.
test-ends: test-oldest test-newest

# TESTS=tests runs the whole suite there instead.
TESTS = $(shell grep ^tests/ tests/both_ends.txt)
# The oldest torch makes a temporary folder in each process, which a killed one leaves.
test-end = export TMPDIR=$$(mktemp -d) && trap 'rm -rf "$$TMPDIR"' EXIT && chmod 1777 "$$TMPDIR" && \
	PATH="$(CURDIR)/$(1)/bin:$$PATH" $(1)/bin/python -m pytest --numprocesses=2 --dist=loadfile \
	-m "not cuda" $(TESTS) $(ARGS)

test-oldest: setup .venv-oldest/ready
	$(call test-end,.venv-oldest)

test-newest: setup .venv-cuda/ready
	$(call test-end,.venv-cuda)

# The GPU tests with no GPU: a CUDA build of torch, on stand-ins for NVIDIA's libraries.
test-cuda: setup .venv-cuda/ready
	.venv-cuda/bin/python -m tests.harness.stand_in -m pytest --numprocesses=2 -m cuda $(ARGS)

# With whichever Python has a CUDA build of torch, which .venv may not.
test-gpu:
	PATH="$(USER_PATH)" $(PYTHON) scripts/test-gpu $(ARGS)

# PyTorch's own distributed tests, with the shmd backend. It takes minutes.
test-pytorch: setup
	$(BIN)/python -m tests.pytorch_distributed $(ARGS)

# Every architecture of transformers, loaded in new processes. It takes a quarter of an hour.
test-models: setup
	$(BIN)/python -m tests.models.judge $(ARGS)

sanitize: setup
	scripts/sanitize $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/generate-protos --check
	scripts/check-protos

bench: setup .venv/bench-ready
	$(BIN)/python -m benchmarks $(ARGS)

chaos: setup
	$(BIN)/python -m tests.chaos $(ARGS)

# 300 kills under a job that checkpoints.
chaos-resume: setup
	$(BIN)/python -m tests.chaos.resume $(ARGS)

soak: setup
	$(BIN)/python -m tests.chaos.soak $(ARGS)

# Records this release's .proto files and samples of what it stores, unless the former break a client.
snapshot: setup
	$(BIN)/python -m tests.compatibility $(ARGS)

protos:
	scripts/generate-protos
