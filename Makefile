PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
# uv finds or downloads the required Python. If uv is not installed, any Python can install it.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: setup demo test lint gpu-check

setup: .venv/installed

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet uv

# An existing .venv is kept, with its extra packages, unless it has another Python version.
.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." \
		|| $(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv
	$(UV) pip install --python $(BIN)/python --constraints constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python cli.py txt2img --int8 --quant-level 2.5

test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Without a .venv it uses $(PYTHON) as it is, so that it needs no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(OPTIONS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
