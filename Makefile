PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint peers

demo: .venv/installed
	$(BIN)/python -m datamodules.synthetic images outputs/demo-data
	$(BIN)/datamodules train experiment=demo datamodule.data=outputs/demo-data

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# FFCV goes in without its dependencies, as its OpenCV would replace ours.
peers: .venv/installed-dev
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation ffcv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/installed
