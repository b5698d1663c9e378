PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready
KERNEL_SOURCES := CMakeLists.txt $(shell find csrc -type f)
VENDOR_TESTS := test-flash test-tilelang test-npu test-fla test-frameworks test-ring test-signatures test-torch \
  test-onnx test-projects test-triton test-windows test-macos test-vllm

# The tests start many Pythons, and each would compile every module anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-builds test-gpu lint bench $(VENDOR_TESTS)

demo: $(READY)
	$(BIN)/python examples/demo.py

# In two processes, whose threads must not spin, or they would hold each other's cores.
test: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m flash_attn_compat bench

# Each installs a vendor's real package, or another system's Python, in an environment of its own, under .venvs.
$(VENDOR_TESTS): test-%: | $(READY)
	tests/vendors/$*/run.sh

# The kernels under sanitizers and emulators, and each way to install.
test-builds: | $(READY)
	tests/builds/run.sh

# On a real GPU, with the PyTorch and Triton that PYTHON has.
test-gpu:
	PYTHON=$(PYTHON) tests/vendors/gpu/run.sh

$(READY): pyproject.toml $(KERNEL_SOURCES)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)'
	$(BIN)/pip install -q -e '.[dev]' --config-settings=build-dir=build/extension
	touch $@
