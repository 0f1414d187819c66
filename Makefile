PYTHON ?= python3
BIN := .venv/bin
NEWEST ?= python3.14
NEWEST_ENV := .venv-$(notdir $(NEWEST))
QUICK := tests/contract/test_guarantees.py tests/contract/test_formats.py tests/decoding tests/tasks/test_video.py \
	tests/loading/test_stand_in.py tests/lightning/test_launchers.py
TOOLS := hypothesis psutil pydicom pytest pytest-timeout pytest-xdist
UV := $(BIN)/uv --quiet --system-certs
# Tests start many processes, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-gpu lint peers test-oldest test-newest fuzz test-processors wheels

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

test-oldest: .venv-oldest/installed
	$(call test-wheel,.venv-oldest,$(QUICK) tests/contract/test_answers.py tests/lightning/test_resume.py tests/augment/test_fast_paths.py \
		tests/lightning/test_agreement.py tests/lightning/test_wraps.py tests/workers/test_processes.py::test_pinning_workers_leave_no_open_files \
		tests/tasks/test_tiles.py)

test-newest: $(NEWEST_ENV)/installed
	$(call test-wheel,$(NEWEST_ENV),$(QUICK))

# Installs a wheel, trains with it outside the checkout, and runs some tests against it.
define test-wheel
	$(UV) build --python $(1) --out-dir $(1)/dist
	$(UV) pip install --python $(1) --no-deps --reinstall $(1)/dist/*.whl
	job=$$(mktemp -d) && cd $$job && $(CURDIR)/$(1)/bin/python -m datamodules.synthetic images data \
		&& $(CURDIR)/$(1)/bin/datamodules train experiment=demo datamodule.data=data trainer.max_epochs=1 \
		trainer.enable_progress_bar=false && rm -r $$job
	$(1)/bin/pytest -q -n 2 --dist worksteal -m "not long" -k "default or not test_guarantees" $(2)
endef

# The C loops. tests/native/Makefile lists the tools that these two need.
fuzz test-processors: .venv/installed
	$(MAKE) -f tests/native/Makefile $@

# Portable wheels for this operating system, in dist/. On Linux it needs Docker, and QEMU for the other processor.
wheels: $(BIN)/uv
	$(UV) tool run cibuildwheel --output-dir dist

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# FFCV and ultralytics go in without their dependencies, as their OpenCV would replace ours.
peers: .venv/installed-dev
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation ffcv ultralytics

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install -q "uv==0.14.*"

.venv/installed: pyproject.toml $(wildcard datamodules/c/*) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml $(wildcard datamodules/c/*) | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@ .venv/installed

# Every dependency at its lower bound. Lightning 2.3 imports pkg_resources, which newer setuptools lacks.
.venv-oldest/installed: pyproject.toml | $(BIN)/uv
	$(UV) venv --clear --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) --resolution lowest-direct -r pyproject.toml --extra lightning --extra tiff
	$(UV) pip install --python $(@D) $(TOOLS) "setuptools<81"
	touch $@

$(NEWEST_ENV)/installed: pyproject.toml | $(BIN)/uv
	$(UV) venv --clear --python $(NEWEST) $(@D)
	$(UV) pip install --python $(@D) -r pyproject.toml --extra lightning --extra gpu --extra tiff $(TOOLS)
	touch $@
