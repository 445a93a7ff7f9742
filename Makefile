# Each target first sets up .venv, so it works in a fresh clone. See CONTRIBUTING.md.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WORKERS ?= 2

BIN := .venv/bin
LOCK := requirements-lock.txt
# A top-level archzoo-NAME/ is what `archzoo new` wrote, and no package of ours.
PROJECTS := $(filter-out archzoo-%,$(wildcard */pyproject.toml plugins/*/pyproject.toml))
PACKAGES := $(PROJECTS:%/pyproject.toml=./%)
# What runs and checks any MODEL. Other top-level packages come with `make setup`.
RUNTIME := ./core ./conformance $(filter ./plugins/%,$(PACKAGES))
OTHERS := $(filter-out $(RUNTIME),$(PACKAGES))
SOURCES := $(PACKAGES:./%=%/src) $(wildcard examples/*/src)
INSTALL := $(BIN)/pip install --quiet --constraint $(LOCK)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist worksteal -ra

.PHONY: demo setup test test-all lint lock

demo: .venv/runtime
	$(BIN)/archzoo generate $(MODEL) --chat "Why is the sky blue? Answer briefly." --max-new-tokens 120
	$(BIN)/archzoo check $(MODEL)

setup: .venv/development

# Pass pytest's own arguments like this: make test ARGS="-m 'not hub' -x"
test: setup
	$(PYTEST) --skip-slow $(ARGS)

test-all: setup
	$(PYTEST) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy $(SOURCES) scripts

# Keeps every pin that still fits. To raise them: make lock ARGS=--upgrade
# uv only resolves, for all platforms at once; pip installs.
lock: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file $(LOCK) $(ARGS) \
		requirements-dev.txt pyproject.toml \
		$(addprefix --no-emit-package=archzoo-,$(notdir $(PACKAGES)))

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One build environment serves all the packages: making one for each takes minutes.
# The lock is no prerequisite: the demo runs on any versions that the packages accept.
.venv/runtime: $(RUNTIME:%=%/pyproject.toml) | $(BIN)/pip
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation $(addprefix -e ,$(RUNTIME))
	touch $@

# Every package is named, so that a changed lock reaches their dependencies too.
# speculators comes without its dependencies, which would change torch and transformers.
.venv/development: $(LOCK) requirements-dev.txt $(OTHERS:%=%/pyproject.toml) | .venv/runtime
	$(INSTALL) wheel
	$(INSTALL) --no-build-isolation -r requirements-dev.txt $(addprefix -e ,$(PACKAGES))
	$(INSTALL) --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@
