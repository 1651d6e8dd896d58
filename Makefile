PYTHON ?= python3
BIN := .venv/bin
BENCHMARK ?= matrix.py --figure docs/growth.png

.PHONY: demo test lint docs benchmark

demo: .venv/installed
	$(BIN)/ppl-models demo

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python docs/build_api.py

benchmark: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmark]'
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/$(BENCHMARK)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[test]'
	@# pip would compile on one core, and the libraries' own tests too. A library's broken example file is no failure.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib ppl_models || true
	touch $@
