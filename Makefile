PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 1

# Each worker gets one thread, because thread pools that share a core wait on each other.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
PYTEST_OPTIONS := --numprocesses auto --maxprocesses 4 --dist loadfile --quiet

.PHONY: venv demo test quick lowest lint docs pictures bench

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

pictures: venv
	KARUSH_UPDATE_PICTURES=1 $(BIN)/pytest tests/manual/test_docs.py --quiet -k torch

test: lint docs
	$(ONE_THREAD) $(BIN)/pytest $(PYTEST_OPTIONS)

quick: venv
	$(ONE_THREAD) $(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow"

.venv-lowest/installed: pyproject.toml | venv
	$(PYTHON) -m venv --clear --without-pip .venv-lowest
	$(BIN)/uv pip install --quiet --no-cache --python .venv-lowest/bin/python --resolution lowest-direct \
		--editable ".[torch,tensorflow,convex,test]"
	touch $@

# The quick tests, with each dependency at the lowest version that pyproject.toml allows.
lowest: .venv-lowest/installed
	$(ONE_THREAD) .venv-lowest/bin/pytest $(PYTEST_OPTIONS) -m "not slow"

# `make bench DATA=folder JOBS="N4 Q7"`. It rewrites the tables of the jobs that it could run.
# OR-Tools (PyEPO's solver) and NGBoost would downgrade protobuf and pandas, which these jobs do not need.
bench: venv
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python -m pip install --quiet --no-deps ortools immutabledict ngboost
	$(BIN)/python -m benchmarks $(JOBS) --write --workers $(WORKERS) $(if $(DATA),--data "$(DATA)")
