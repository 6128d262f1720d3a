# Each target sets up what it needs in .venv. Only Python 3.11 or later, make and a C compiler are assumed.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt

# The editable install links each file, so that mypy can follow the package's layout. It is made again
# when a file is added or removed, or the kernel changes. It is compiled, since tests start it hundreds of times.
SOURCES := $(sort $(shell find core transforms pipelines launch -type f -not -name '*.pyc' -not -name '*.so'))
LINKED := .venv/linked-$(firstword $(shell echo $(SOURCES) | cksum))

JOB_TESTS := tests/launch tests/pipelines tests/transforms

.PHONY: setup demo test test-jobs test-properties lint docs site test-sanitizers test-integration test-flink test-spark test-packaging bench bench-peers pins

setup: .venv/dev $(LINKED)

demo: $(LINKED)
	$(BIN)/shardwright convert examples/trips.csv --output out/demo --split train=90,test=10 --overwrite
	$(BIN)/shardwright cat out/demo --split test --limit 3

test: setup
	$(BIN)/pytest -q -n 2 $(addprefix --ignore=,tests/laws $(JOB_TESTS)) -m "not hypothesis"

test-jobs: setup
	$(BIN)/pytest -q -n 2 $(JOB_TESTS) -m "not hypothesis"

test-properties: setup
	$(BIN)/pytest -q -n 2 tests/laws
	$(BIN)/pytest -q -n 2 --ignore tests/laws -m hypothesis

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python -m docs.generate

site: setup
	$(BIN)/mkdocs build

test-sanitizers: setup
	.ci/test-sanitizers

test-integration: setup
	.ci/test-integration

test-flink: setup
	.ci/test-flink

test-spark: setup
	.ci/test-spark

test-packaging: setup
	.ci/test-packaging

bench: setup
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-peers: $(UV)
	benchmarks/install-peers

pins: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file constraints.txt

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/dev: pyproject.toml constraints.txt | $(UV)
	$(INSTALL) --requirement pyproject.toml --all-extras --group dev
	@touch $@

$(LINKED): pyproject.toml $(wildcard core/kernel/*) | $(UV)
	$(INSTALL) --editable . --reinstall-package shardwright \
		--config-settings-package shardwright:editable_mode=strict
	$(BIN)/python -m compileall -q build/__editable__*
	@rm -f .venv/linked-* && touch $@
