PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY = 1

# The major and minor version of an interpreter. Empty if it fails to run, as a pyenv shim can.
get_version = $(shell $(1) -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null || true)
SELECTED_VERSION := $(call get_version,$(PYTHON))
MISSING_PYTHON = Cannot run $(PYTHON). Install Python $(PYTHON_VERSION), or set PYTHON to its path

GPU_TESTS := tests/integration/test_gpu.py tests/export/quantization/test_gpu_vit.py \
  $(addprefix tests/runtime/backends/test_,decoders.py device_encoder.py providers.py)

.PHONY: demo test lint benchmarks gpu check-python

demo: .venv/installed
	$(BIN)/zsl demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/installed-dev
	$(BIN)/python -m benchmarks

# A venv of its own, since onnxruntime and onnxruntime-gpu overwrite each other.
gpu: .venv-gpu/pyvenv.cfg
	.venv-gpu/bin/pip install -e '.[train,gpu,gpu-decoder,tensorrt,openvino,dev]'
	@# The benchmark runs even if a test fails, so that one run gives every result.
	ZSL_REQUIRE_GPU=1 .venv-gpu/bin/pytest $(GPU_TESTS); status=$$?; \
	  .venv-gpu/bin/python -m benchmarks gpu && exit $$status

check-python:
	@$(if $(SELECTED_VERSION),:,$(error $(MISSING_PYTHON)))

# Checked on every run, so that a venv of another Python version is replaced.
.venv/pyvenv.cfg .venv-gpu/pyvenv.cfg: check-python
	@if [ "$(call get_version,$(@D)/bin/python)" != $(SELECTED_VERSION) ]; then \
	  [ ! -e $(@D) ] || echo "Replacing $(@D), which does not run Python $(SELECTED_VERSION)."; \
	  $(PYTHON) -m venv --clear $(@D); \
	fi

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -e '.[train,cpu]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -e '.[train,cpu,heic,openvino,parquet,ray,serve,video,dev]'
	touch $@
