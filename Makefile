PYTHON ?= python3
BIN := .venv/bin
ECHO_MODULE := /usr/lib/nginx/modules/ngx_http_echo_module.so
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
# Tests wait a good deal, so two cores keep three processes busy.
PARALLEL := -n 3 --dist loadfile
CORE_TESTS := tests/stores tests/fetchers tests/aiocache/cli tests/aiocache/order \
	$(filter-out %/test_fsspec.py %/test_seeking.py,$(wildcard tests/aiocache/test_*.py))

# Container images often set it, and the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-tools test-core test-conda test-install lint chaos chaos-training bench fuzz

demo: .venv/.demo
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/shards.py

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

# A campaign has eight workers and a time limit, so it gets the machine to itself.
test-slow: .venv/.dev
	$(BIN)/pytest $(PARALLEL) -m slow --ignore tests/chaos $(ARGS)
	$(BIN)/pytest tests/chaos

# The S3 and Azure servers and the browser. Without them `make test` skips what needs them.
test-tools:
	.ci/servers
	command -v chromium || { $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install --yes chromium; }

# The cache itself under another Python, without the frameworks: make test-core PYTHON=python3.13
test-core:
	$(PYTHON) -m venv --clear .venv-core
	.venv-core/bin/pip install --quiet -c requirements/pins.txt -e . -r requirements/core.txt
	.venv-core/bin/pytest $(CORE_TESTS) $(ARGS)

test-conda:
	.ci/conda $(PARALLEL) $(CORE_TESTS) tests/test_readme.py::test_the_first_loop $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/install $(or $(ARGS),wheel git)

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-training: .venv/.dev
	$(BIN)/python -m tests.chaos.training $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench $(ECHO_MODULE)
	.ci/servers minio s3fs litdata
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: .venv/.dev
	$(BIN)/pip install --quiet -c requirements/pins.txt atheris
	$(BIN)/python -m tests.fuzz_tar -max_total_time=60 $(ARGS)
	$(BIN)/python -m tests.fuzz_zip -max_total_time=60 $(ARGS)

$(ECHO_MODULE):
	$(AS_ROOT) apt-get update
	$(AS_ROOT) apt-get install --yes curl nginx-light libnginx-mod-http-echo

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The pins are constraints, so each target installs only what it needs.
.venv/.demo: pyproject.toml requirements/pins.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c requirements/pins.txt -e . pillow
	touch $@

# TransferQueue asks for Ray's dashboard and telemetry packages, and runs without them.
# The tests import a small part of the frameworks, so compiling all of them would waste a minute.
.venv/.dev: requirements/dev.txt requirements/core.txt .venv/.demo
	$(BIN)/pip install --quiet --no-compile -c requirements/pins.txt -r $<
	$(BIN)/pip install --quiet -c requirements/pins.txt --no-deps TransferQueue
	touch $@

.venv/.bench: requirements/bench.txt .venv/.dev
	$(BIN)/pip install --quiet -c requirements/pins.txt -r $<
	touch $@
