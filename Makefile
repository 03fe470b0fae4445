PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST ?= .venv-lowest

.PHONY: reproduce test lint test-gpu test-lowest test-slurm bench profile reference docs

reproduce: $(VENV)/installed
	$(BIN)/bnrepro reproduce --suite fig1

# The tests start Python many times, so the package is compiled first.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q bnrepro
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests of the simulated device, on a real CUDA or MPS one.
test-gpu: $(VENV)/installed-dev
	BNREPRO_TEST_DEVICE=gpu $(BIN)/pytest tests/devices/on_a_device.py

# The tests again, on the lowest version of every dependency. That needs Python 3.11 or 3.12.
test-lowest: $(LOWEST)/installed-dev
	$(MAKE) test VENV=$(LOWEST)

# As root, with Debian's slurm-wlm and munge. It starts a one-node Slurm on loopback, and stops it again.
test-slurm: $(VENV)/installed-dev
	$(BIN)/pytest -m slurm

# PARTS picks some: see docs/development.md. DATA is a folder of photographs.
bench: $(VENV)/installed-bench
	$(BIN)/python -m tests.benchmarks $(PARTS) $(if $(DATA),--data "$(DATA)")

# Where a step's time goes in each fused engine. It needs an x86 CPU's cycle counter.
profile: $(VENV)/installed-dev
	$(BIN)/python -m tests.benchmarks.profile $(if $(DATA),--data "$(DATA)")

# Replaces results/reference, in some days. DATA is Imagenette, and TINY is Tiny-ImageNet.
reference: $(VENV)/installed
	$(BIN)/python -m scripts.make_reference $(if $(DATA),--data "$(DATA)") $(if $(TINY),--tiny "$(TINY)") $(FLAGS)

# Writes the docs' tables, and the reference's figures, from the reference's logs.
docs: $(VENV)/installed
	$(BIN)/bnrepro report --reference --figures results/reference/figures
	$(BIN)/python -m scripts.write_tables

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --editable ".[dev]"
	touch $@

$(VENV)/installed-bench: $(VENV)/installed-dev
	$(BIN)/pip install --editable ".[bench]"
	touch $@

ifneq ($(VENV),$(LOWEST))
$(LOWEST)/installed-dev: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) scripts/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --constraint $(LOWEST)/constraints.txt --editable ".[dev]"
	touch $(LOWEST)/installed $@
endif
