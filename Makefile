PYTHON ?= $(shell cat .python-version)
OLDEST_PYTHON := $(shell sed -n 's/^python_requires = >=//p' setup.cfg)
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := requirements.lock
# uv finds or fetches a Python, and installs. Where the machine has no uv, it goes into .tools.
OWN_UV := $(if $(shell command -v uv),,.tools/bin/uv)
UV := $(or $(OWN_UV),uv)
INSTALL := $(UV) pip install --quiet --compile-bytecode --build-constraints $(LOCK)
# CUDA's libraries are several GB, so they come only where there is a GPU.
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)
QUICK := tests/internals/test_private_apis.py tests/test_hub.py tests/strategies tests/callbacks \
	tests/training/test_stock_faults.py tests/engine/test_tpu.py tests/checkpoints/test_storage.py \
	tests/data/test_arrays.py tests/platforms/test_training.py \
	-k "not vertex and not sagemaker and not kubeflow"

# $(call environment,FOLDER,PYTHON) makes a virtual environment, unless that one is there already.
define environment
@test -x $(1)/bin/python || $(UV) venv --quiet --python $(2) $(1) 2>/dev/null || \
	{ echo "Python $(2) could be neither found nor fetched. Install it, and try again." >&2; exit 1; }
@case $(2) in [0-9]*) $(1)/bin/python -V | grep -q "^Python $(2)" || \
	{ echo "$(1) does not hold Python $(2). Remove that folder, and try again." >&2; exit 1; };; esac
endef

.PHONY: demo test test-all test-oldest lint docs chart benchmark lock

demo: $(VENV)/.installed-demo
	$(BIN)/python -m recipes.classify $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(if $(GPU),0,2) -m "not slow" $(ARGS)

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n $(if $(GPU),0,2) $(ARGS)

# The quick tests, on the oldest Python and the oldest version of each package that setup.cfg allows.
test-oldest: | $(OWN_UV)
	$(call environment,$(VENV)-oldest,$(OLDEST_PYTHON))
	$(INSTALL) --python $(VENV)-oldest --resolution lowest-direct --upgrade --editable ".[hub,suite]"
	$(VENV)-oldest/bin/python -m pytest -n 2 -m "not slow" $(QUICK) $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the manual into site/. A broken link or a name that does not exist fails it.
docs: $(VENV)/.installed-dev
	$(BIN)/zensical build --clean --strict

# Redraws the README's chart from the README's table.
chart: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.chart

benchmark: $(VENV)/.installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# Takes the latest release of every package that setup.cfg allows.
lock: | $(OWN_UV)
	$(UV) pip compile --quiet setup.cfg --extra dev --extra benchmarks --extra gpu --python-platform linux \
		--python-version $(PYTHON) --upgrade --no-annotate --custom-compile-command "make lock" \
		--output-file $(LOCK)
	{ echo "# Written by \`make lock\`: setup.cfg's requirements, with TensorFlow's TPU build."; \
		sed -n '/^install_requires/,/^$$/{s/tensorflow>/tensorflow-tpu>/;s/^  *\([a-z]\)/\1/p;}' setup.cfg; \
	} > requirements-tpu.txt

$(VENV)/.installed-%: setup.cfg $(LOCK) .python-version | $(OWN_UV)
	$(call environment,$(VENV),$(PYTHON))
	$(INSTALL) --python $(VENV) --constraints $(LOCK) --editable ".[$*$(GPU)]"
	@touch $@

# It starts outside this folder, where pyenv would insist on the Python that is yet to be fetched.
.tools/bin/uv:
	@{ (cd / && python3 -m venv "$(CURDIR)/.tools") && \
		.tools/bin/python -m pip install --quiet --constraint $(LOCK) uv; } >/dev/null 2>&1 || \
		{ echo "uv is needed, and python3 could not install it. Install uv, and try again." >&2; exit 1; }
