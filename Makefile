PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

ifeq ($(wildcard src/stallwise/schemas/__init__.py),)
$(error This checkout lacks the symbolic links in src/stallwise. Clone it again with: git clone -c core.symlinks=true)
endif

.PHONY: demo test lint snapshots lock

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# Many tests wait for processes, so even two cores keep four workers busy. The slowest tests are listed at the end.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder --durations 10 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the golden replies, the schemas, the tool reference and the type stub anew. Read the diff before you commit it.
snapshots: $(INSTALLED)
	$(BIN)/python -m stallwise.server.reference > docs/tools.md
	$(BIN)/python -m stallwise.server.type_stub | $(BIN)/ruff format --stdin-filename api.pyi > src/stallwise/__init__.pyi
	STALLWISE_UPDATE_SNAPSHOTS=1 $(BIN)/pytest -q tests/server/test_schemas.py tests/tools/test_golden.py

# Needs uv. Versions stay as they are unless ARGS=--upgrade is given.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate --quiet \
		--custom-compile-command "make lock" --output-file requirements.lock $(ARGS)

$(INSTALLED): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements.lock --editable .
	touch $@
