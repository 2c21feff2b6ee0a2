PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
# The oldest Triton that we support, and the newest that a torch release pins.
TRITONS := 3.6.0 3.9.0

PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet

.PHONY: demo test test-sparse test-triton test-install benchmark

demo: $(VENV)/.package
	$(PY) -m gat_sparse

test: $(VENV)/.torch_scatter
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# SparseTensor and NeighborLoader. torch_sparse stays out of the environment, where it would change PyG.
test-sparse: $(VENV)/.torch_scatter
	test -d $(VENV)/sparse || $(PIP) --no-build-isolation --no-deps --target $(VENV)/sparse torch_sparse==0.6.18
	PYTHONPATH=$(VENV)/sparse $(PY) -c "import torch_sparse"
	PYTHONPATH=$(VENV)/sparse $(PY) -m pytest -q tests/test_torch_sparse.py

test-triton: $(VENV)/.dev
	set -e; for version in $(TRITONS); do \
		test -d $(VENV)/triton-$$version || $(PIP) --no-deps --target $(VENV)/triton-$$version triton==$$version; \
		PYTHONPATH=$(VENV)/triton-$$version $(PY) -m pytest -q -n 2 tests/test_triton_compilation.py; \
	done

# Installs the last commit into a new environment, from a wheel and then from git, and runs the demo.
test-install:
	set -e; scratch=$$(mktemp -d); trap 'rm -rf $$scratch' EXIT; cd $$scratch; \
	$(PYTHON) -m venv env; \
	env/bin/pip install --quiet $(TORCH); \
	env/bin/pip wheel --quiet --no-deps git+file://$(CURDIR); \
	for source in *.whl git+file://$(CURDIR); do \
		env/bin/pip install --quiet $$source; \
		env/bin/python -m gat_sparse; \
		env/bin/pip uninstall --quiet --yes gat_sparse; \
	done

benchmark: $(VENV)/.dev
	$(PY) -m benchmarks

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
