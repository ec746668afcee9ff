PYTHON ?= python3
VENV ?= .venv
NOTEBOOKS ?= notebooks/*.ipynb
# An NVIDIA GPU brings the `cuda` extra with it, or `cuda12` if its driver is older than 580.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 + 0 { print ($$1 < 580 ? ",cuda12" : ",cuda") }')
INSTALL := $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable
# Each test process holds a copy of JAX, and on a GPU some of its memory. There, the tests of one
# file take turns, since the largest would not fit side by side.
PYTEST := $(VENV)/bin/python -m pytest -q --numprocesses=auto --maxprocesses=4 \
	--dist=$(if $(CUDA),loadfile,worksteal)

.PHONY: demo test test-all test-gpu changed-kernels bench peers lint notebooks docs

demo: $(VENV)/installed
	$(VENV)/bin/python -m recurrent_jax

test: $(VENV)/installed
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/installed-all
	$(PYTEST) --require-extras $(ARGS)

# On an H100. The fingerprints are recorded only if every test passes.
test-gpu: $(VENV)/installed-offline
	$(VENV)/bin/python -c 'import jax; assert "H100" in jax.devices()[0].device_kind'
	$(PYTEST) -m gpu
	JAX_PLATFORMS=cpu $(VENV)/bin/python -m benchmarks.fingerprints --record

changed-kernels: $(VENV)/installed-offline
	JAX_PLATFORMS=cpu $(VENV)/bin/python -m benchmarks.fingerprints $(ARGS)

bench: $(VENV)/installed-dev
	$(VENV)/bin/python -m benchmarks $(ARGS)

peers: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks.peers.fetch

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

notebooks: $(VENV)/installed-dev
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter execute $(ARGS) $(NOTEBOOKS)

docs: $(VENV)/installed-dev
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) ".[test$(CUDA)]"
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) ".[dev]"
	touch $@

$(VENV)/installed-offline: $(VENV)/installed-dev
	$(INSTALL) ".[offline]"
	touch $@

$(VENV)/installed-all: $(VENV)/installed
	$(INSTALL) ".[test-all]"
	touch $@
