PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Other releases, which the tests run beside the installed one.
OTHERS := $(addprefix $(VENV)/others/,distributed-2024.1.0 distributed-2025.1.0 dask-kubernetes-2026.3.0 python-3.9)

# The tests mostly wait, so two cores can serve this many test processes.
PROCESSES ?= 6
# Or each Python process that the tests start would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test soak bench lint generate ready-to-test

demo: $(VENV)/has-demo
	@$(BIN)/dask-autoscaler demo

test: ready-to-test
	$(BIN)/pytest --numprocesses $(PROCESSES) -m "not soak"

soak: ready-to-test
	$(BIN)/pytest --numprocesses $(PROCESSES) -m soak

bench: $(VENV)/has-dev $(OTHERS)
	$(BIN)/python -m benchmarks

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	"$$($(BIN)/python -m dask_sandbox.binaries)/helm" lint --strict charts/*

generate: $(VENV)/has-dev
	$(BIN)/python -m tools.generate --kubernetes

ready-to-test: $(VENV)/has-dev $(OTHERS)
	$(BIN)/python -m dask_sandbox.binaries
	$(BIN)/python -m dask_sandbox.binaries traefik=3.7

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON")'
	@$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV)"
	@$(BIN)/pip install --editable '.[$*]' >$@.log 2>&1 || { cat $@.log; exit 1; }
	@touch $@

# Old schedulers borrow the installed release's dependencies.
$(VENV)/others/distributed-%: | $(BIN)/pip
	rm -rf $@.part && $(BIN)/pip install --quiet --no-deps --target $@.part dask==$* distributed==$* && mv $@.part $@

$(VENV)/others/dask-kubernetes-%: | $(BIN)/pip
	rm -rf $@.part && $(BIN)/pip install --quiet --target $@.part dask-kubernetes==$* && mv $@.part $@

# The oldest Python that a scheduler may have, with the oldest Dask.
$(VENV)/others/python-%: | $(VENV)/has-dev
	rm -rf $@.part && "$$($(BIN)/python -m dask_sandbox.binaries python=$*)/python" -m venv $@.part
	$@.part/bin/python -m pip install --quiet dask==2024.1.0 distributed==2024.1.0 'numpy<2' && mv $@.part $@
