PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*/*)
STDLIB = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")
PLATLIB = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('platlib'))")
AT_ONCE := --no-print-directory --jobs 2

# Modules are compiled as they are first imported. Otherwise each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint setup dev-packages dev-kernels

demo: .venv/installed
	$(BIN)/fastweight train "$(STDLIB)" --out runs/demo --time 60s --include '*.py' \
		--exclude site-packages --exclude dist-packages --exclude test --exclude tests \
		--exclude encodings --exclude pydoc_data
	$(BIN)/python examples/read_once.py runs/demo

test: setup
	$(MAKE) $(AT_ONCE) lint pytest

# Most tests are too small to gain from torch's threads. A third worker keeps two cores busy while
# a test waits. xdist would start with the files of most tests, and end with the slowest.
pytest: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/check_layout.py src/fastweight

setup: .venv/installed-dev .venv/oldest-transformers

$(BIN)/python:
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed. Try: make PYTHON=python3.12')"
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing fastweight into .venv. The first time takes a few minutes."
	$(INSTALL) . --quiet
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing fastweight and its checks into .venv. The first time takes a few minutes."
	$(MAKE) $(AT_ONCE) dev-packages dev-kernels
	rm -rf "$(PLATLIB)/fastweight" && mkdir "$(PLATLIB)/fastweight"
	find .venv/wheel -name '*.so' -exec mv {} "$(PLATLIB)/fastweight" ';'
	touch $@ .venv/installed

# pip works on one core, so the kernels are built meanwhile. The imports leave their bytecode.
dev-packages:
	SKBUILD_WHEEL_CMAKE=false $(INSTALL) '.[dev]' --quiet --no-compile
	$(BIN)/python -c "import cyclopts, hypothesis, openai, pytest, torch._dynamo"

# tests/test_packaging.py uses this wheel too.
dev-kernels:
	rm -rf .venv/wheel
	nice -n 5 $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir .venv/wheel .
	$(BIN)/python -m zipfile --extract .venv/wheel/*.whl .venv/wheel/files

# The Hugging Face export is also tested under the oldest release that it supports.
.venv/oldest-transformers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ transformers==5.17.0 \
		huggingface-hub==1.33.0 httpx==0.29.0 httpcore==1.0.9 certifi
