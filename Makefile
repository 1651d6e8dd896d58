PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= first_call linear mixtures posteriors sequences steps

.PHONY: demo test lint benchmark

demo: .venv/installed
	$(BIN)/ppl-models demo

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[benchmark]'
	for name in $(BENCHMARKS); do env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/$$name.py || exit; done

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[test]'
	touch $@
