PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: report test quick lab lint install

report: install
	$(BIN)/workbench report --out reports $(ARGS)

# Idle OpenMP threads must sleep, or the test processes spin against each other.
test: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# tests/quick.py says which tests these are.
quick: install
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -p tests.quick -q -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lab: install
	$(BIN)/workbench lab $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
