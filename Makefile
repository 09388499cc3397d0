PYTHON ?= python3
EXTRAS ?= test
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed-
	$(BIN)/shohin demo

test: .venv/installed-$(EXTRAS)
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras, so that `make demo` installs no more than it needs.
.venv/installed-: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
