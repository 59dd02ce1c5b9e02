PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*/*)
STDLIB = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")
# pip would compile all of these too, and on one core. Like pip, we let a file fail to compile.
RARELY_IMPORTED := /tests/|/testing/_internal/|/transformers/models/(?!auto/)[^/]+/(?!__init__)

.PHONY: demo test lint setup

demo: .venv/installed
	$(BIN)/fastweight train "$(STDLIB)" --out runs/demo --time 60s --include '*.py' \
		--exclude site-packages --exclude dist-packages --exclude test --exclude tests \
		--exclude encodings --exclude pydoc_data
	$(BIN)/python examples/read_once.py runs/demo

# Two workers of one thread each: most tests are too small to gain from torch's threads.
# The tests start many processes. Where Python may not write bytecode, each would compile anew.
test: lint
	$(BIN)/python -m compileall -q src tests/support
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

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
	$(INSTALL) '.[dev]' --quiet --no-compile
	$(BIN)/python -m compileall -qq -j0 -x '$(RARELY_IMPORTED)' .venv/lib/*/site-packages || true
	touch $@ .venv/installed

# The Hugging Face export is also tested under the oldest release that it supports.
.venv/oldest-transformers: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ transformers==5.17.0 \
		huggingface-hub==1.33.0 httpx==0.29.0 httpcore==1.0.9 certifi
