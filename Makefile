PYTHON ?= python3
PROMPT ?= What time is it in Tokyo, and what is 3 * 17?
BIN := .venv/bin

# Handed over in the environment, unexpanded, so that quotes and dollars stay text.
unexport PROMPT MODEL
export LOOPL_PROMPT := $(value PROMPT)
ifdef MODEL
export LOOPL_MODEL := $(value MODEL)
endif

# The GPU that llama.cpp is built for. On a Mac it always builds Metal, and needs no flag.
CUDA_HOME ?= /usr/local/cuda
ROCM_PATH ?= /opt/rocm
TOOLKITS := PATH="$$PATH:$(CUDA_HOME)/bin:$(ROCM_PATH)/bin"
works = $(shell $(TOOLKITS) $(1) >/dev/null 2>&1 && echo yes)
FOUND := $(if $(call works,nvidia-smi -L),cuda,$(if $(call works,rocminfo),hip))
COMPILER_cuda := nvcc
COMPILER_hip := hipcc
MISSING := $(and $(FOUND),$(if $(call works,$(COMPILER_$(FOUND)) --version),,$(COMPILER_$(FOUND))))
GPU := $(if $(MISSING),none,$(or $(FOUND),none))
FLAG_cuda := -DGGML_CUDA=ON
FLAG_hip := -DGGML_HIP=ON
FLAG_vulkan := -DGGML_VULKAN=ON
ifeq ($(filter cuda hip vulkan none,$(GPU)),)
$(error GPU must be cuda, hip, vulkan or none. A Mac uses Metal with no setting)
endif
LLAMA_VERSION := $(shell sed -n 's/^ *llama-cpp-python==\([0-9.]*\).*/\1/p' setup.cfg)
GPU_BUILD := $(if $(FLAG_$(GPU)),.venv/llama-$(LLAMA_VERSION)-$(GPU))

.PHONY: run test lint bench soak

run: .venv/installed
	@$(BIN)/loopl run -- "$$LOOPL_PROMPT"

# A file's tests stay in one process, because they share a loaded model or a server.
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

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

# pip would keep a build for the CPU that it has installed or cached, whatever the flags.
.venv/llama-%: | $(BIN)/pip
	@echo "Compiling llama.cpp for $(GPU), which can take half an hour. GPU=none uses the CPU." >&2
	@rm -f .venv/llama-*
	@$(TOOLKITS) CMAKE_ARGS="$$CMAKE_ARGS $(FLAG_$(GPU))" $(BIN)/pip install --quiet --no-deps \
		--force-reinstall --no-cache-dir --no-binary llama-cpp-python \
		llama-cpp-python==$(LLAMA_VERSION) >&2
	@touch $@

.venv/installed: setup.cfg $(GPU_BUILD) | $(BIN)/pip
ifeq ($(GPU),none)
ifneq ($(MISSING),)
	@echo "There is a GPU but no $(MISSING), so the CPU is used. Install its toolkit to use it." >&2
endif
endif
	@echo "Installing. The first time, llama.cpp is compiled, which takes a few minutes." >&2
	@$(BIN)/pip install --quiet --editable . >&2
	@touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
