# Everything goes into .venv; uv itself goes into .tools.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

# Where this is set, every process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint gpu

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet "uv>=0.9"

install: $(UV)
	$(UV) sync --frozen --all-extras --python $(PYTHON)

# It needs no extra, and none of the tools for development.
demo: $(UV)
	$(UV) sync --frozen --no-dev --inexact --python $(PYTHON)
	$(BIN)/melapath demo --out melapath-demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadscope --no-loadscope-reorder --tb=native

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: no GPU here')"
	$(BIN)/pytest tests/runtime tests/bundle tests/pipeline tests/training
	$(BIN)/python benchmarks/speed.py --out runs/speed
	$(BIN)/python benchmarks/engines.py networks --out runs/speed
	$(UV) pip install --python $(BIN)/python "nvidia-nvjpeg==13.*"
	$(BIN)/python benchmarks/engines.py decoders --out runs/speed
