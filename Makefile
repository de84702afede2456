PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench fuzz

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The pins are constraints, so each target installs only what it needs.
.venv/.demo: pyproject.toml requirements/pins.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c requirements/pins.txt -e . pillow
	touch $@

.venv/.dev: requirements/dev.txt .venv/.demo
	$(BIN)/pip install --quiet -c requirements/pins.txt -r $<
	touch $@

.venv/.bench: requirements/bench.txt .venv/.dev
	$(BIN)/pip install --quiet -c requirements/pins.txt -r $<
	touch $@
