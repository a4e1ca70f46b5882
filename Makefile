# Each target sets up what it needs in .venv. PYTHON=/path/to/python names its interpreter.
PYTEST_ARGS ?= -n 2
BIN := .venv/bin

# The product runs on this version or later. The tests need exactly this one, because ONNX Runtime
# has no build for the next. The demo prefers it too, so that both can share .venv.
PYTHON_VERSION := $(shell cat .python-version)
ifeq ($(filter-out demo board clean,$(MAKECMDGOALS)),)
PYTHON_VERSION := $(PYTHON_VERSION)+
endif

.PHONY: demo test lint format board clean FORCE

demo: .venv/product
	$(BIN)/loopwright demo

test: .venv/development
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/development
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# The emulated Arm board that the tests use when it is there.
board: .board/ready

clean:
	rm -rf .venv .board

# This file changes only when the environment is replaced, and then the packages are installed again.
.venv/pyvenv.cfg: FORCE
	@scripts/create_venv.sh .venv $(PYTHON_VERSION)

.venv/product: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/development: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --editable ".[dev,dask,torch]"
	@touch $@ .venv/product

.board/ready: scripts/arm_board.sh | .venv/pyvenv.cfg
	PYTHON=$(BIN)/python bash scripts/arm_board.sh .board
	@touch $@
