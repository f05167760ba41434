PYTHON ?= python3
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu-check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

# Most of these packages' files are never imported, so they are compiled on first use.
.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@ .venv/base

demo: .venv/base
	$(BIN)/autoaccum demo $(ARGS)

test: .venv/dev
	$(BIN)/python -m tests.emulator.suite $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so that it runs from a bare checkout with no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)
