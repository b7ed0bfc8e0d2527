PYTHON ?= python3
VENV ?= .venv
MANIFEST ?= manifest.yaml

.PHONY: install tune bench winners test lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

tune: install
	$(VENV)/bin/autotune tune $(MANIFEST)

bench: install
	$(VENV)/bin/autotune bench $(MANIFEST)

winners: install
	$(VENV)/bin/python benchmarks/ship_winners.py

test: install
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
