PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: install train test test-slow test-all lint docs wheel bench gpu

install: $(VENV)/.installed-dev

# make train ARGS="task=omniglot trainer.steps=500"
train: $(VENV)/.installed
	$(BIN)/python scripts/train.py $(ARGS)

test: install
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in build/site. A broken link or docstring fails it.
docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

wheel: install
	$(BIN)/python scripts/wheel_check.py

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing: a GPU machine brings its own PyTorch. make gpu ARGS="--output DIR"
gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py $(ARGS)

# pip comes last in a new environment, so an interrupted one is made again.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# What training needs, and no more.
$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -e .
	touch $@

# One stamp per extra of pyproject.toml.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check -e ".[$*]"
	touch $@ $(VENV)/.installed
