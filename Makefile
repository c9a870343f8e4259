PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLD_DIFFUSERS := $(VENV)/old-diffusers

.PHONY: demo test bench

demo: $(READY)
	$(BIN)/python examples/train.py

test: $(READY) $(OLD_DIFFUSERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest
	PYTHONPATH=$(OLD_DIFFUSERS) $(BIN)/python -m pytest tests/adapters/test_diffusers_*.py

bench: $(READY)
	$(BIN)/python benchmarks/output.py
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.modules

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

# The oldest diffusers that the adapter supports, and what it imports that the newest does not.
$(OLD_DIFFUSERS): | $(READY)
	$(BIN)/python -m pip install --no-deps --target $@ "diffusers==0.38.*" "httpx<1" httpcore
