PYTHON ?= python3
VENV ?= .venv
MAMBA ?= micromamba
TORCH := torch==2.13.0
NEWEST_TORCH := torch==2.14.1
# The oldest Triton that we support, and one that needs other limits on registers. `test-full` has the newest.
TRITONS := 3.4.0 3.6.0

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
OLDEST := $(VENV)-oldest
NEWEST := $(VENV)-newest
ARM := $(VENV)-aarch64
ARM_PIP := $(PYTHON) -m pip install --quiet --target $(ARM)/lib/python3.11/site-packages --python-version 3.11 \
	--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all:

.PHONY: demo lint test test-full test-triton test-oldest test-newest test-aarch64 test-install benchmark

demo: $(VENV)/.package
	$(PY) -m gat_sparse

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

test: lint
	$(PY) $(PYTEST) -m "not full"

test-full: $(VENV)/.torch_scatter
	$(PY) $(PYTEST) -m full

test-triton: $(VENV)/.dev
	set -e; for version in $(TRITONS); do \
		test -d $(VENV)/triton-$$version || $(PIP) --no-deps --target $(VENV)/triton-$$version triton==$$version; \
		PYTHONPATH=$(VENV)/triton-$$version $(PY) $(PYTEST) tests/test_triton_compilation.py; \
	done

# This stack has torch_scatter and torch_sparse too, so it covers SparseTensor and NeighborLoader.
test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/python $(PYTEST) -m "not full"

test-newest: $(NEWEST)/.dev
	$(NEWEST)/bin/python $(PYTEST) -m "not full"

# Needs qemu-user, and takes minutes.
test-aarch64: $(ARM)/.dev
	QEMU_LD_PREFIX=/usr/aarch64-linux-gnu qemu-aarch64 $(ARM)/bin/python -m pytest -q -p no:cacheprovider \
		tests/test_parity.py tests/test_projection.py -k "numba and (dense_formula or any_shape or products)"

test-install: $(VENV)/.dev $(OLDEST)/.dev
	$(PY) -m tests.install $(PY) $(OLDEST)/bin/python

benchmark: $(VENV)/.dev
	$(PY) -m benchmarks.models

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(PIP) $(TORCH) --editable '.[dev]' setuptools wheel
	touch $@

# It is published only as source, and needs torch and a C++ compiler. The first build takes minutes.
$(VENV)/.torch_scatter: $(VENV)/.dev
	$(PIP) --no-build-isolation torch_scatter==2.1.2
	touch $@

$(OLDEST)/.dev: pyproject.toml
	$(MAMBA) create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge \
		python=3.10 'pytorch=2.4.1=cpu*' pytorch_scatter pytorch_sparse numba=0.60 pip
	$(OLDEST)/bin/python -m pip install --quiet torch_geometric==2.5.0 hypothesis matplotlib pytest pytest-xdist
	touch $@

$(NEWEST)/.dev: pyproject.toml
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade $(NEWEST_TORCH) --editable '.[test]'
	touch $@

$(ARM)/.dev: pyproject.toml
	CONDA_OVERRIDE_GLIBC=2.36 $(MAMBA) create --yes --quiet --platform linux-aarch64 --prefix $(abspath $(ARM)) \
		--channel conda-forge python=3.11
	$(ARM_PIP) --no-deps torch==2.9.1  # pip would pick its dependencies for this machine
	$(ARM_PIP) filelock networkx sympy typing_extensions torch_geometric numba pytest
	touch $@
