PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo setup test test-fast lint soak bench lock

demo: setup
	@HUBSCORE_DATA_DIR="$${HUBSCORE_DATA_DIR:-.hubscore}" exec $(BIN)/hubscore demo $(ARGS)

setup: .venv/.installed
	@scripts/install-postgres.sh

test: lint setup
	@scripts/install-test-tools.sh
	$(BIN)/pytest -q $(ARGS)

test-fast: .venv/.dev-installed
	$(BIN)/pytest -q -m "not (postgres or browser or slow)" $(ARGS)

lint: .venv/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

soak: setup .venv/.dev-installed
	$(BIN)/python -m tests.soak $(ARGS)

bench: setup .venv/.dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

LOCK := $(BIN)/uv pip compile --quiet --universal --fork-strategy fewest --upgrade --python-version 3.15 --no-header --no-annotate pyproject.toml
lock: .venv/.installed
	$(BIN)/pip install --quiet uv
	$(LOCK) --output-file requirements.txt
	$(LOCK) --extra dev --constraint requirements.txt --output-file requirements-dev.txt

$(BIN)/pip:
	@scripts/make-venv.sh $(PYTHON)

.venv/.installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

.venv/.dev-installed: requirements-dev.txt .venv/.installed
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@touch $@
