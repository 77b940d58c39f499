PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slurm test-install lint benchmark-data benchmark-report

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "drbench needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bench demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slurm: install
	tests/slurm/with-cluster $(BIN)/pytest tests/slurm

test-install: install
	PYTHON=$(PYTHON) tests/install/check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark-data: install
	PYTHONPATH=tests $(BIN)/python -P tests/benchmarks/data.py

benchmark-report: install
	PYTHONPATH=tests $(BIN)/python -P tests/benchmarks/report.py
