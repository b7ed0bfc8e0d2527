PYTHON ?= python3
VENV ?= .venv
MANIFEST ?= manifest.yaml
CONSTRAINTS ?= constraints.txt
TESTS ?=
# For two cores. Some tests mostly wait, for a time-out or a cluster, and the third process uses that time.
JOBS ?= 3
INTERFACE := tests/compatibility/interface.txt
OLDEST_VENV ?= build/torch-oldest
NEWEST_VENV ?= build/torch-newest
OLDEST_TORCH := $(shell sed -n 's/^ *"torch>=\(.*\)",/\1/p' pyproject.toml)

.PHONY: install native hooks tune bench winners generated test test-torch test-torch-oldest test-torch-newest lint

install: $(VENV)/.compiled

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@

# pip would compile on one core, and the libraries' own tests too. Like pip, we pass over the files that are written
# for another version of Python.
$(VENV)/.compiled: $(VENV)/.installed
	$(VENV)/bin/python -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' $(VENV)/lib || true
	touch $@

native: $(VENV)/.installed
	AUTOTUNE_NATIVE_DIR=build/native $(VENV)/bin/python -c 'from autotune.runtime import native; native.wait()'

hooks: install
	$(VENV)/bin/pre-commit install

tune: install
	$(VENV)/bin/autotune tune $(MANIFEST)

bench: install
	$(VENV)/bin/autotune bench $(MANIFEST)

winners: install
	$(VENV)/bin/python benchmarks/ship_winners.py

# The interface only gains lines, so that a name which has gone still fails its test.
generated: install
	$(VENV)/bin/autotune ops --schema > manifest.schema.json
	lines=$$($(VENV)/bin/python tests/compatibility/test_interface.py) && \
		printf '%s\n' "$$lines" | LC_ALL=C sort -u -o $(INTERFACE) - $(INTERFACE)
	$(VENV)/bin/python benchmarks/ship_winners.py --sources

# The tests start many processes, which must keep their bytecode: only what they import is then compiled, and once.
# They also share cores, so an OpenMP thread that spins takes time from the one that it waits for.
# Files start in their own order: pytest-xdist's would leave those with a few long tests to the end.
test: $(VENV)/.installed
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive \
		$(VENV)/bin/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(TESTS)

# Some tests of each layer, and every family's ops against PyTorch's, which are found by their conformance manifests.
test-quick: JOBS = 2
test-quick: override TESTS += -m 'quick and not gpu'
test-quick: test

# The tests on both ends of the range of PyTorch that pyproject.toml accepts, each in an environment of its own.
test-torch: test-torch-oldest test-torch-newest

test-torch-oldest: build/constraints-oldest.txt
	$(MAKE) test VENV=$(OLDEST_VENV) CONSTRAINTS=$<

test-torch-newest: build/constraints-newest.txt
	$(MAKE) install VENV=$(NEWEST_VENV) CONSTRAINTS=$<
	$(NEWEST_VENV)/bin/pip install --quiet --upgrade torch
	$(MAKE) test VENV=$(NEWEST_VENV) CONSTRAINTS=$<

build/constraints-oldest.txt: constraints.txt pyproject.toml
	mkdir -p build
	sed 's/^torch==.*/torch==$(OLDEST_TORCH).*/' $< > $@

build/constraints-newest.txt: constraints.txt
	mkdir -p build
	sed '/^torch==/d' $< > $@

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy
