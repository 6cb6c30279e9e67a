# Each target creates .venv and installs what it needs, and does so again only when the build's inputs change.

PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find native_ops returnn_tf -name '*.cc' -o -name '*.cu' -o -name '*.h')
# mypy and import-linter cannot follow setup.py's folder mapping, so they read a tree of symlinks.
TREE := build/tree

.PHONY: install demo test pytest test-all test-changed lint reference docs wheel hooks bench gpu-test tree clean

install: .venv/.with-demo

demo: .venv/.with-demo
	$(BIN)/returnn-tf demo g2p

test: lint docs pytest

pytest: .venv/.with-test
	$(BIN)/pytest -n auto --dist worksteal

# Also what CI has no time for.
test-all: export ALL_CASES := 1
test-all: test

# The tests that mirror the files which differ from the commit BASE, without the slow ones.
BASE ?= HEAD
test-changed: lint
	tests=$$($(BIN)/python tests/support/affected_tests.py $(BASE)) && \
		$(BIN)/pytest -n auto --dist worksteal -m 'not slow' $$tests

lint: .venv/.with-test tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p returnn_tf
	cd $(TREE) && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

reference: .venv/.with-test
	$(BIN)/python tools/manual/write_reference.py

# The extra `docs` is part of `test`, so that the C++ is not compiled once more for it.
docs: .venv/.with-test
	$(BIN)/python -m mkdocs build

# auditwheel gives it the oldest manylinux tag that this machine's C and C++ libraries allow.
wheel: build/release-tools/bin/auditwheel
	rm -rf build/wheel
	build/release-tools/bin/python -m build --outdir build/wheel
	for library in ops confinement; do \
		$(PYTHON) -m zipfile -l build/wheel/*.whl | grep -q libreturnn_tf_$$library.so \
			|| { echo "libreturnn_tf_$$library.so was not built" >&2; exit 1; }; \
	done
	PATH="$(CURDIR)/build/release-tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

build/release-tools/bin/auditwheel:
	$(PYTHON) -m venv build/release-tools
	build/release-tools/bin/python -m pip install --quiet --disable-pip-version-check build 'auditwheel>=6.4' patchelf

hooks: .venv/.with-test
	$(BIN)/python -m pip install --quiet --disable-pip-version-check pre-commit
	$(BIN)/pre-commit install --hook-type pre-commit --hook-type pre-push

# All scripts run, also after one has missed a target. JOBS holds options for bench_jobs.py.
bench: .venv/.with-bench
	status=0; $(BIN)/python tools/benchmarks/bench_jobs.py $(JOBS) || status=1; \
	for script in $(filter-out %/bench_jobs.py,$(sort $(wildcard tools/benchmarks/bench_*.py))); do \
		echo "== $$script"; $(BIN)/python $$script || status=1; \
	done; exit $$status

# Needs nvcc, and a $(PYTHON) with PyTorch for CUDA, NumPy and pytest; no TensorFlow and no .venv.
gpu-test: export RETURNN_TF_CUDA_LIBRARY := $(CURDIR)/build/libreturnn_tf_cuda.so
gpu-test:
	$(PYTHON) native_ops/gpu/build.py "$$RETURNN_TF_CUDA_LIBRARY"
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no GPU")'
	$(SANITIZER) $(PYTHON) -m pytest -q tests/gpu --ignore tests/gpu/test_tensorflow.py -m card
	$(if $(SANITIZER),,$(PYTHON) tools/benchmarks/gpu_kernels.py)

tree:
	@rm -rf $(TREE) && mkdir -p $(TREE)/returnn_tf
	@for path in returnn_tf/* native_ops datasets layers; do ln -s ../../../$$path $(TREE)/returnn_tf/; done

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The published figures compare with this release of PyTorch.
.venv/.with-bench: PINS := torch==2.13.0

.venv/.with-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]' $(PINS)
	@touch $@
