PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: install demo test lint chaos bench bench-engine bench-limits bench-simulated bench-starts generate check-packages

install: .venv/demo.stamp

demo: .venv/demo.stamp
	$(BIN)/launcher-populator demo $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/dev.stamp
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/dev.stamp
	$(BIN)/python -m tests.bench $(ARGS)

bench-engine: .venv/dev.stamp
	$(BIN)/python -m tests.bench.engine $(ARGS)

bench-limits: .venv/dev.stamp
	$(BIN)/python -m tests.bench.limits

bench-simulated: .venv/dev.stamp
	$(BIN)/python -m tests.bench.simulated $(ARGS)

bench-starts: .venv/dev.stamp
	$(BIN)/python -m tests.starts $(ARGS)

generate: .venv/dev.stamp
	$(BIN)/python -m scripts.generate_crds
	$(BIN)/python -m scripts.render_install
	$(BIN)/python -m scripts.document_settings

check-packages:
	PYTHON=$(PYTHON) scripts/check_packages.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[demo]"
	@touch $@

.venv/dev.stamp: .venv/demo.stamp
	$(INSTALL) -e ".[demo,dev]"
	@touch $@
