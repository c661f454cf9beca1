PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint floors bench

demo: .venv/run-ready
	$(BIN)/tdstream demo

# Idle BLAS threads spin, and would take the cores from the other test processes.
# Three of those keep two cores busy, since many tests wait.
# The tests start many processes, which without cached bytecode would each compile all that they import.
test: .venv/dev-ready
	OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the lowest version of each dependency that pyproject.toml allows. Its own cache makes it install a server too.
floors: .venv/dev-ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/floors
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct --extra gym --extra hdf5 \
		pyproject.toml > .venv/floors/pins.txt
	$(BIN)/uv pip install --quiet --python .venv/floors -r .venv/floors/pins.txt --editable . \
		httpx pytest pytest-timeout xlsxwriter
	XDG_CACHE_HOME=$(CURDIR)/.venv/floors/cache NUMBA_CACHE_DIR=$(CURDIR)/.venv/floors/cache/numba \
		.venv/floors/bin/pytest tests/install/test_smoke.py

bench: .venv/dev-ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/run-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	UV_SYSTEM_CERTS=1 $(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@ .venv/run-ready
