PYTHON ?= python3
VENV ?= .venv
# An NVIDIA GPU brings the `cuda` extra with it.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
# Each test process holds a copy of JAX, and on a GPU some of its memory.
PYTEST := $(VENV)/bin/python -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile

.PHONY: demo test test-all bench peers lint notebooks docs

demo: $(VENV)/installed
	$(VENV)/bin/python -m recurrent_jax

test: $(VENV)/installed
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/installed-all
	$(PYTEST) --require-extras $(ARGS)

bench: $(VENV)/installed-dev
	$(VENV)/bin/python -m benchmarks $(ARGS)

peers: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks.peers.fetch

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

notebooks: $(VENV)/installed-dev
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter execute $(ARGS) notebooks/*.ipynb

docs: $(VENV)/installed-dev
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[test$(CUDA)]"
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/installed-all: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[test-all]"
	touch $@
