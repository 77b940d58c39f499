PYTHON ?= python3
# Another build of torch, such as https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
BIN := .venv/bin
INSTALLED := .venv/.installed
INDEX_USED := .venv/.torch-index
REFERENCE_OUT ?= reports/reference

.PHONY: install demo reference test test-slurm test-install test-lower-bounds lint

install: $(INSTALLED)
	@test -z '$(TORCH_INDEX)' || grep -qsxF '$(TORCH_INDEX)' $(INDEX_USED) || \
		{ echo 'This .venv has torch from another index. Remove .venv, and give the command again.' >&2; exit 2; }

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "drbench needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
ifneq ($(TORCH_INDEX),)
	$(BIN)/pip show --quiet torch 2>/dev/null || { \
		$(BIN)/pip install --index-url '$(TORCH_INDEX)' $$(grep '^torch' constraints.txt) && echo '$(TORCH_INDEX)' > $(INDEX_USED); }
endif
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/bench demo

reference: install
ifeq ($(REFERENCE_OUT),reports/reference)
	@# The report would take the manual's figure for a user's own, and write beside it
	rm -f reports/reference/figures/*.png
endif
	unset MLFLOW_TRACKING_URI && \
		$(BIN)/bench report --results results/reference --study reports/reference.toml --out '$(REFERENCE_OUT)' --no-umap

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-slurm: install
	tests/slurm/with-cluster $(BIN)/pytest tests/slurm

test-install: install
	PYTHON=$(PYTHON) tests/install/check

test-lower-bounds:
	PYTHON=$(PYTHON) tests/install/lower-bounds

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One for each script in tests/benchmarks
benchmark-%: install
	PYTHONPATH=tests $(BIN)/python -P tests/benchmarks/$*.py
