PYTHON ?= python3
MINUTES ?= 3
BIN := .venv/bin
RUN := runs/$(shell date +%Y%m%d-%H%M%S)

.PHONY: run test

run: .venv/installed
	$(BIN)/qba-gym train --minutes $(MINUTES) --out $(RUN)/ppo
	$(BIN)/qba-gym evaluate fcfs psf aa qba aa:tuned qba:tuned $(RUN)/ppo --plot $(RUN)/comparison.png

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q -n 2

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,cluster,dev]'
	touch $@
