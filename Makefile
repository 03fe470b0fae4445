PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: reproduce test lint bench test-slurm reference

reproduce: $(VENV)/installed
	$(BIN)/bnrepro reproduce

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PARTS picks some of: mnist memory inception streaming sweep reading. DATA is a folder of photographs.
bench: $(VENV)/installed-dev
	$(BIN)/python -m tests.benchmarks $(PARTS) $(if $(DATA),--data "$(DATA)")

# As root, with Debian's slurm-wlm and munge. It starts a one-node Slurm on loopback, and stops it again.
test-slurm: $(VENV)/installed-dev
	$(BIN)/pytest -m slurm

# Replaces results/reference, in some hours.
reference: $(VENV)/installed
	$(BIN)/bnrepro reproduce --suite all $(if $(DATA),--data "$(DATA)")
	rm -rf results/reference/runs
	$(BIN)/python scripts/keep_reference.py results/runs
	$(BIN)/bnrepro report results/reference --figures results/reference/figures

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --editable ".[dev]"
	touch $@
