PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: report test quick lab lint install

report: install
	$(BIN)/workbench report --out reports $(ARGS)

# Idle OpenMP threads must sleep, or the test processes spin against each other. The tests start
# Python over a hundred times, so it must keep its bytecode.
TESTING := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE=
PARALLEL := -n 3 --dist loadfile --no-loadscope-reorder

test: install
	$(TESTING) $(BIN)/pytest $(PARALLEL) $(ARGS)

# tests/quick.py says which tests these are.
quick: install
	$(TESTING) $(BIN)/python -m pytest -p tests.quick -q $(PARALLEL) $(ARGS)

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
