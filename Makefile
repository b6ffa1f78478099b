PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-large test-clients test-gpu test-cluster chaos soak check format proto constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed: make PYTHON=python3.11")'
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@

# These are written for the CPU, also on a machine that has a GPU.
demo test test-large chaos soak: export CUDA_VISIBLE_DEVICES :=

demo: install
	$(BIN)/python examples/demo.py

# Files run in their own order, so that those of one folder share its worker processes.
test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-large: install
	$(BIN)/python -m pytest -m large $(ARGS)

# Runs in the caller's Python, because a GPU machine usually has its own build of PyTorch.
# Most of the time goes into compiling, so tests run side by side, but for those that fill the GPU.
# Twelve jobs suit 16 cores and 80 GB. The longest tests are listed first.
GPU_JOBS ?= 12
SMALL_GPU_TESTS := pool engine speculation models lora kernels quantized_products
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/worker:$(CURDIR)/proto:$(PYTHONPATH)
test-gpu:
	$(PYTHON) -m pytest -m gpu -n $(GPU_JOBS) --maxschedchunk 1 $(SMALL_GPU_TESTS:%=tests/gpu/test_%.py) $(ARGS)
	$(PYTHON) -m pytest -m gpu -n 4 tests/gpu/test_node.py tests/gpu/test_quantized_models.py $(ARGS)
	$(PYTHON) -m pytest -m gpu tests/gpu/test_memory.py $(ARGS)

.venv-clients/.installed: tests/clients/requirements.txt
	$(PYTHON) -m venv --clear .venv-clients
	.venv-clients/bin/python -m pip install --quiet --requirement $<
	touch $@

test-clients: install .venv-clients/.installed
	$(BIN)/python -m pytest -m clients tests/clients $(ARGS)

test-cluster: install
	hack/test-cluster.sh $(ARGS)

chaos: install
	$(BIN)/python -m pytest tests/chaos/families.py tests/chaos/adapters.py tests/chaos/speculation.py \
		tests/chaos/interpreted.py
	$(BIN)/python -m tests.chaos $(ARGS)
	$(BIN)/python -m pytest tests/chaos/trading.py
	$(BIN)/python -m tests.chaos.pool $(ARGS)

soak: install
	$(BIN)/python -m tests.chaos.soak $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto:
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto \
		--grpc_python_out=proto --mypy_out=quiet:proto --mypy_grpc_out=quiet:proto proto/elasticllm_proto/v1/*.proto

# Pins what .venv holds now. The local part of a version ("+cpu") names a build, not a release.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt
