PYTHON ?= python3
BIN := .venv/bin

.PHONY: venv demo test lint docs bench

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

# Each worker gets one thread, because thread pools that share a core wait on each other.
test: lint docs
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --quiet

bench: venv
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/rates_speed.py R1 R2 R3
	$(BIN)/python benchmarks/nodes_speed.py N1 N2 N3 SOC
	$(BIN)/python benchmarks/flows_speed.py F1 F2 F3
	$(BIN)/python benchmarks/glm_speed.py G1 --threads 2
