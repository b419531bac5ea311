PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: install demo test lint bench report gpu-check test-hosts test-oldest

install: $(INSTALLED)

.venv/.dependencies: requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	touch $@

$(INSTALLED): .venv/.dependencies pyproject.toml setup.py $(wildcard csrc/*.* csrc/cpu/*)
	$(BIN)/pip install --quiet --no-build-isolation -e .
	touch $@

demo: $(INSTALLED)
	$(BIN)/fastpoi demo

test: $(INSTALLED)
	$(PYTEST) -q -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For real check-ins: make bench ARGS="--checkins FILE --categories FILE"
bench: $(INSTALLED)
	$(BIN)/pytest -q bench --benchmark-columns=median,iqr,rounds --benchmark-min-rounds=3 --results=build/bench.json $(ARGS)

report: $(INSTALLED)
	$(BIN)/python -m bench.report

# It installs no dependency, so it needs no network: it uses .venv if there is one, else PYTHON.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check $(ARGS)

# The hosts need NumPy 1. Their environment imports the extension that was built in the checkout.
.venv-hosts/.dependencies: requirements/hosts.txt
	$(PYTHON) -m venv .venv-hosts
	.venv-hosts/bin/pip install --quiet --no-compile -r requirements/hosts.txt
	touch $@

test-hosts: $(INSTALLED) .venv-hosts/.dependencies
	.venv-hosts/bin/pytest -q tests/integrations

test-oldest: $(INSTALLED)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet -r requirements/oldest.txt -e .
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest -q -n 2 --dist worksteal
