PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# CUDA's libraries are several GB, so they come only where there is a GPU.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)

.PHONY: demo test lint benchmark

demo: $(VENV)/.installed-recipes
	$(BIN)/python -m recipes.classify $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(if $(GPU),0,2) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*$(GPU)]"
	touch $@
