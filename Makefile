# Each target first sets up .venv, so it works in a fresh clone.
PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= 2
SOURCES := $(wildcard core/src conformance/src plugins/*/src examples/*/src)
PROJECTS := $(SOURCES:src=pyproject.toml)

.PHONY: demo test lint setup

demo: setup
	$(BIN)/archzoo generate $(MODEL) --chat "Why is the sky blue? Answer briefly." --max-new-tokens 120
	$(BIN)/archzoo check $(MODEL)

# Pass pytest's own arguments like this: make test ARGS="-m 'not hub' -x"
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist worksteal -ra $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES) scripts

setup: .venv/installed

# One build environment serves all the packages: making one for each takes minutes.
# speculators comes without its dependencies, which would change torch and transformers.
.venv/installed: requirements-dev.txt $(PROJECTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet hatchling editables wheel
	$(BIN)/pip install --quiet --no-build-isolation -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@
