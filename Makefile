# Every target sets up what it needs in .venv. PYTHON may name any Python from 3.11 to 3.13.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full sweep lint bench zoo clean

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -rfEs -m "not full"

test-full: .venv/.dev .venv/.bench
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

sweep: .venv/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

zoo: .venv/.bench
	$(BIN)/python -m benchmarks.zoo $(ARGS)

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@ .venv/.core
