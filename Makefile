PYTHON ?= python3
BIN := .venv/bin

.PHONY: venv demo test lint docs

venv: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: venv
	$(BIN)/karush demo

lint: venv
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: venv
	$(BIN)/mkdocs build --strict --quiet

test: lint docs
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --quiet
