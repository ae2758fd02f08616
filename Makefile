# `make serve` and `make test` need only Python 3.11+, make and a C++20 compiler.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

NATIVE := CMakeLists.txt $(shell find native -type f -not -name "*.pyc")
FORMATTED := $(shell find native tests examples benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.c')
# The native tests link the objects in this folder too, so each is compiled once.
EDITABLE := --quiet --no-build-isolation --config-settings=build-dir=build/host --editable
# A file's tests share fixtures and servers, so each file stays in one process.
PYTEST := $(BIN)/pytest -q -rfEs --numprocesses auto --maxprocesses 8 --dist loadfile

.PHONY: serve install test test-all lint format docs protos clean

serve: install
	$(BIN)/primserve serve $(ARGS)

install: .venv/installed

# The package is editable, and its library is rebuilt when a native source changes.
.venv/installed: pyproject.toml $(NATIVE)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core cffi cmake ninja
	$(BIN)/pip install $(EDITABLE) .
	$(BIN)/python -m compileall -q service
	touch $@

.venv/%-extra: .venv/installed
	$(BIN)/pip install $(EDITABLE) '.[$*]'
	touch $@

test: .venv/test-extra
	tests/native/run host
	$(PYTEST) --suite light

test-all: test .venv/test-all-extra
	$(PYTEST) --suite heavy

lint: .venv/lint-extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python native/check_includes.py
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: .venv/lint-extra
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(FORMATTED)

docs: install
	$(BIN)/python docs/generate.py > docs/ops.md
	$(BIN)/python docs/chart.py > docs/speed.svg

# Each .proto file is read at run time from the descriptor set beside it.
protos: .venv/test-extra
	for file in $$(find service -name '*.proto'); do \
	  $(BIN)/python -m grpc_tools.protoc -I$${file%/*} --descriptor_set_out=$${file%.proto}.binpb $$file; \
	done

clean:
	rm -rf .venv build dist
