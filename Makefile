PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: bench demo test quick lint

demo: .venv/installed
	$(BIN)/vlmscope study

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/speed.py

test: lint
	$(PYTEST)

quick: .venv/installed
	$(PYTEST) -m "not real"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

# The peers hold transformers back, so they get an environment of their own.
.venv-bench/installed: pyproject.toml
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --editable ".[bench]"
	touch $@
