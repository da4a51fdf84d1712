PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# CUDA's libraries are several GB, so they come only where there is a GPU.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)
QUICK := tests/test_internals.py tests/strategies tests/callbacks tests/training/test_stock_faults.py \
	tests/training/test_tpu.py tests/checkpoints/test_storage.py tests/data/test_arrays.py \
	tests/platforms/test_training.py -k "not vertex and not sagemaker and not kubeflow"

.PHONY: demo test test-all test-oldest lint benchmark

demo: $(VENV)/.installed-recipes
	$(BIN)/python -m recipes.classify $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(if $(GPU),0,2) -m "not slow" $(ARGS)

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(if $(GPU),0,2) $(ARGS)

# The quick tests, on the oldest version of each package that setup.cfg allows.
test-oldest: $(VENV)/.installed-dev
	$(PYTHON) -m venv $(VENV)/oldest
	sed -n '/^install_requires/,/^$$/s/ *\(.*\)>=/\1==/p' setup.cfg > $(VENV)/oldest/versions.txt
	$(VENV)/oldest/bin/python -m pip install --quiet -c $(VENV)/oldest/versions.txt \
		--editable ".[testing]" hypothesis pytest-xdist
	$(VENV)/oldest/bin/python -m pytest -n 2 $(QUICK) $(ARGS)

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
