# Each target sets up .venv by itself. ARGS is passed on: make test ARGS="-k scaler"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
WEB := tests/web/node_modules/.installed
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: help install demo test test-slow lint format regress bench tables

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "make %-10s %s\n", $$1, $$2}'

install: $(READY)  ## Install ampc and the development tools in .venv

demo: $(READY)  ## Train a digit classifier in fp16, beside an fp32 run
	@$(BIN)/python -m models.demo $(ARGS)

test: $(READY)  ## Run the tests, but for the slow ones
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(READY) $(WEB)  ## Run the long tests: WebGPU, TensorRT, onnxruntime-web (needs npm)
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

lint: $(READY)  ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)  ## Format the code, and fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

regress: $(READY)  ## Hold the sample models to their recorded baselines
	$(BIN)/ampc regress models/suite.toml $(ARGS)

bench: $(READY)  ## Measure ampc beside its peers, and rewrite the tables in docs/benchmarks.md
	$(BIN)/python -m benchmarks $(ARGS)

tables: $(READY)  ## Regenerate the kernel and op tables from the installed ONNX Runtime and TensorRT
	$(BIN)/python -m tests.null_device $(BIN)/python scripts/update_runtime_tables.py
	$(BIN)/python -m scripts.update_tensorrt_table

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("ampc needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@

$(WEB): tests/web/package-lock.json
	@command -v npm >/dev/null || { echo "the tests of docs/web.md need Node.js 20 and npm"; exit 1; }
	npm ci --prefix tests/web --ignore-scripts --no-audit --no-fund
	@touch $@
