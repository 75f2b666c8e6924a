PYTHON ?= python3
PROMPT ?= What time is it in Tokyo, and what is 3 * 17?
BIN := .venv/bin

# Handed over in the environment, unexpanded, so that quotes and dollars stay text.
unexport PROMPT MODEL
export LOOPL_PROMPT := $(value PROMPT)
ifdef MODEL
export LOOPL_MODEL := $(value MODEL)
endif

.PHONY: run test lint bench soak

run: .venv/installed
	@$(BIN)/loopl run -- "$$LOOPL_PROMPT"

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak $(ONLY)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: pass one with PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	@echo "Installing. The first time, llama.cpp is compiled, which takes a few minutes." >&2
	@$(BIN)/pip install --quiet --editable . >&2
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
