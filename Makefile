PYTHON ?= $(firstword $(shell command -v python$$(cat .python-version)) python3)
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
OLDEST := torch==2.11.0 torchvision==0.26.0 triton==3.6.0
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
# The tests start many processes. Bytecode is written for the modules that they import, and for no others.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint test-oldest gpu-check

demo: .venv/installed
	$(BIN)/fundusfast demo

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The same tests, with the oldest supported torch and Triton ahead of the installed ones.
test-oldest: .venv/installed-dev .oldest
	PYTHONPATH=$(CURDIR)/.oldest $(PYTEST)

# Installs nothing, so it needs no network. It uses .venv if `make test` has made one.
gpu-check:
	$(if $(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --prefer-binary -e ".[dev,dali]"
	touch $@ .venv/installed

.oldest:
	$(BIN)/pip install --quiet --no-compile --target $@ $(OLDEST)
