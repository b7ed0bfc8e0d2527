PYTHON ?= python3
VENV ?= .venv
MANIFEST ?= manifest.yaml

.PHONY: install tune bench winners test lint

install: $(VENV)/.installed

# pip compiles on one core. Like pip, we pass over the files that are written for another version of Python.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(VENV)/bin/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@

tune: install
	$(VENV)/bin/autotune tune $(MANIFEST)

bench: install
	$(VENV)/bin/autotune bench $(MANIFEST)

winners: install
	$(VENV)/bin/python benchmarks/ship_winners.py

# The tests start many processes, which would each compile the source where Python writes no bytecode.
# They also share cores, so an OpenMP thread that spins takes time from the one that it waits for.
test: install
	$(VENV)/bin/python -m compileall -q autotune kernels
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
