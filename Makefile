PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

demo: .venv/installed
	$(BIN)/vlmscope study

test: lint
	$(BIN)/pytest

quick: .venv/installed
	$(BIN)/pytest -m "not real"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
