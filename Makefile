PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLD_DIFFUSERS := $(VENV)/old-diffusers
PYTEST := -m pytest --numprocesses auto --dist worksteal
DEMO := .venv-demo
# Measuring coverage takes a third of the tests' time, so only CI does it unasked.
COVERAGE ?= $(if $(CI),--cov)
NIGHTLY ?= https://download.pytorch.org/whl/nightly/cpu

.PHONY: demo test test-slow test-core test-oldest test-newest test-prerelease docs bench

demo: $(DEMO)/.ready
	@$(DEMO)/bin/python examples/demo.py

test: $(READY) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python $(PYTEST) -m "not slow" $(COVERAGE)

test-slow: $(READY) $(OLD_DIFFUSERS)
	$(BIN)/python $(PYTEST) -m slow
	PYTHONPATH=$(OLD_DIFFUSERS) $(BIN)/python $(PYTEST) tests/adapters/test_diffusers_*.py

test-core: $(READY)
	$(BIN)/python $(PYTEST) -m "core and not slow"

# MONAI asks for torch 2.8 but runs on 2.7, so that goes in second. Newer torchao runs on neither.
test-oldest: PYTHON = python3.10
test-oldest:
	$(MAKE) .venv-oldest/.ready PYTHON=$(PYTHON) VENV=.venv-oldest PINS="'torch==2.8.*' 'torchao==0.16.*'"
	.venv-oldest/bin/python -m pip install --no-warn-conflicts "torch==2.7.*" "torchvision==0.22.*"
	.venv-oldest/bin/python $(PYTEST)
	@# A build without CUDA lacks some of torch's private functions. PyPI has none for Linux.
	micromamba create --yes --prefix ./.venv-oldest-cpu --channel conda-forge \
		python=3.10 "pytorch-cpu=2.7" numpy pytest
	.venv-oldest-cpu/bin/python -m pytest tests/audit/test_any_build.py \
		tests/torch_internals/test_operators.py tests/torch_internals/test_retention.py

test-newest: PYTHON = python3.14
test-newest:
	$(MAKE) .venv-newest/.ready PYTHON=$(PYTHON) VENV=.venv-newest
	.venv-newest/bin/python $(PYTEST)

# The next torch, to hear of a change in its private parts before users do.
test-prerelease:
	$(MAKE) .venv-prerelease/.ready VENV=.venv-prerelease
	.venv-prerelease/bin/python -m pip install --upgrade --pre --no-warn-conflicts torch torchvision \
		--index-url $(NIGHTLY)
	.venv-prerelease/bin/python $(PYTEST) -m "not slow" --continue-on-collection-errors

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: export HF_HUB_OFFLINE = 1
bench: $(READY)
	$(BIN)/python -m benchmarks

# torch warns without NumPy.
$(DEMO)/.ready: pyproject.toml
	@echo "Installing torch into $(DEMO). This happens once."
	@$(PYTHON) -m venv $(DEMO)
	@$(DEMO)/bin/python -m pip install -qq --disable-pip-version-check --no-compile --editable . numpy
	@touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]" $(PINS)
	@# nnU-Net's networks, which pin an older timm than the tests need, and two older MONAIs.
	$(BIN)/python -m pip install --no-deps "dynamic-network-architectures==0.4.4"
	for version in 1.3.2 1.4.0; do \
		$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/old-monai/$$version \
			"monai==$$version" || exit; \
	done
	touch $@

# The oldest diffusers that the adapter supports, and what it imports that the newest does not.
$(OLD_DIFFUSERS): | $(READY)
	$(BIN)/python -m pip install --no-deps --target $@ "diffusers==0.38.*" "httpx<1" httpcore
