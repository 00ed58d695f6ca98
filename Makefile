PYTHON ?= python3
MINUTES ?= 3
BIN := .venv/bin
VLLM_CASES ?= 120
RUN := runs/$(shell date +%Y%m%d-%H%M%S)
# The tests start many Python processes, which would each parse the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run notebooks test test-release test-vllm test-vllm-newest

run: .venv/installed
	$(BIN)/qba-gym train --minutes $(MINUTES) --out $(RUN)/ppo
	$(BIN)/qba-gym evaluate fcfs psf aa qba aa:tuned qba:tuned $(RUN)/ppo --plot $(RUN)/comparison.png

# Without the variable, every frame of a progress bar would be stored.
notebooks: .venv/installed
	TTY_COMPATIBLE=0 $(BIN)/jupyter execute --inplace --NotebookClient.record_timing=False notebooks/*.ipynb

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not release'

test-release: .venv/installed
	$(BIN)/pytest -q -n 2 -m release

test-vllm: .venv-vllm/installed
	VLLM_CASES=$(VLLM_CASES) .venv-vllm/bin/pytest -q -n 2 tests_vllm

test-vllm-newest: .venv-vllm/installed
	.venv-vllm/bin/pip install --quiet --no-deps --upgrade --target .venv-vllm/newest vllm
	PYTHONPATH=.venv-vllm/newest VLLM_CASES=$(VLLM_CASES) .venv-vllm/bin/pytest -q -n 2 tests_vllm

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,cluster,dev]'
	touch $@

.venv-vllm/installed: pyproject.toml tests_vllm/requirements.txt tests_vllm/requirements-no-deps.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --requirement tests_vllm/requirements.txt --editable .
	.venv-vllm/bin/pip install --quiet --no-deps --requirement tests_vllm/requirements-no-deps.txt
	touch $@
