PYTHON ?= python3
BIN := .venv/bin
NEWEST ?= python3.14
QUICK := tests/contract/test_guarantees.py tests/contract/test_formats.py tests/decoding tests/tasks/test_video.py \
	tests/loading/test_stand_in.py tests/lightning/test_launchers.py
TOOLS := hypothesis psutil pydicom pytest pytest-timeout pytest-xdist
UV := UV_COMPILE_BYTECODE=1 $(BIN)/uv --quiet --native-tls

.PHONY: demo test test-long test-gpu lint peers test-oldest test-newest

demo: .venv/installed
	$(BIN)/python -m datamodules.synthetic images outputs/demo-data
	$(BIN)/datamodules train experiment=demo datamodule.data=outputs/demo-data

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long"

test-long: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m long

# It looks for the driver before it installs anything.
test-gpu:
	@nvidia-smi -L || { echo "make test-gpu needs an NVIDIA GPU and its driver, and nvidia-smi finds none." >&2; exit 1; }
	$(MAKE) $(BIN)/uv
	$(UV) venv --allow-existing --python $(PYTHON) .venv-gpu
	$(UV) pip install --python .venv-gpu -e ".[gpu,tiff]" $(TOOLS)
	@.venv-gpu/bin/python -c "import sys, torch; \
		torch.cuda.is_available() or sys.exit(f'PyTorch {torch.__version__} cannot use this GPU. Install a build for your driver in .venv-gpu.'); \
		print(torch.cuda.get_device_name(), 'with PyTorch', torch.__version__)"
	.venv-gpu/bin/pytest -q tests/gpu tests/loading/test_device.py; failed=$$?; \
		.venv-gpu/bin/python benchmarks/busy.py && exit $$failed

# Every dependency at its lower bound. Lightning 2.3 imports pkg_resources, which newer setuptools lacks.
test-oldest: $(BIN)/uv
	$(UV) venv --clear --python $(PYTHON) .venv-oldest
	$(UV) pip install --python .venv-oldest --resolution lowest-direct -r pyproject.toml --extra lightning --extra tiff
	$(UV) pip install --python .venv-oldest $(TOOLS) "setuptools<81"
	$(call test-wheel,.venv-oldest,$(QUICK) tests/contract/test_answers.py tests/lightning/test_resume.py tests/augment/test_fast_paths.py \
		tests/lightning/test_agreement.py tests/lightning/test_wraps.py tests/workers/test_processes.py::test_pinning_workers_leave_no_open_files)

test-newest: $(BIN)/uv
	$(UV) venv --clear --python $(NEWEST) .venv-newest
	$(UV) pip install --python .venv-newest -r pyproject.toml --extra lightning --extra gpu --extra tiff $(TOOLS)
	$(call test-wheel,.venv-newest,$(QUICK))

# Installs a wheel, trains with it outside the checkout, and runs some tests against it.
define test-wheel
	$(UV) build --python $(1) --out-dir $(1)/dist
	$(UV) pip install --python $(1) --no-deps $(1)/dist/*.whl
	job=$$(mktemp -d) && cd $$job && $(CURDIR)/$(1)/bin/python -m datamodules.synthetic images data \
		&& $(CURDIR)/$(1)/bin/datamodules train experiment=demo datamodule.data=data trainer.max_epochs=1 \
		trainer.enable_progress_bar=false && rm -r $$job
	$(1)/bin/pytest -q -n 2 --dist worksteal -m "not long" -k "default or not test_guarantees" $(2)
endef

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

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install -q uv

.venv/installed: pyproject.toml $(wildcard datamodules/c/*) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml $(wildcard datamodules/c/*) | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/installed
