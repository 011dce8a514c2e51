PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEMO_INSTALLED := .venv/.demo-installed
MINIMUMS := .venv/minimums
# OCR cannot be had on every Python: see the extra `all` in pyproject.toml.
READER = $(shell $(PYTHON) -c 'import sys; print("ocr" if sys.version_info < (3, 15) else "documents")')
# Tests spend much of their time waiting, so this suits even two cores.
PARALLEL := -n 4 --dist worksteal
# The tests start hundreds of processes, and without stored bytecode each compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-minimums chaos lint format bench test-cluster k8s lock

demo: $(DEMO_INSTALLED)
	$(BIN)/fanout demo

test: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m 'not slow' $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# Both of those again, with each dependency at the lowest version that pyproject.toml allows.
# The tests of LiteLLM's and Gemini's clients skip, because those two need newer versions.
test-minimums: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(MINIMUMS)
	$(BIN)/uv pip compile --quiet pyproject.toml --extra all --resolution lowest-direct --no-deps \
		--python $(MINIMUMS) -o $(MINIMUMS)/pins.txt
	$(BIN)/uv pip install --quiet --python $(MINIMUMS) --constraint $(MINIMUMS)/pins.txt --editable '.[all,test]' pip
	$(MINIMUMS)/bin/pytest $(PARALLEL) $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

# Needs CLUSTER_KUBECONFIG, CLUSTER_CONTEXT, IMAGE, JOBS_IMAGE and RELEASED_IMAGE; see docs/operations.md.
test-cluster: $(INSTALLED)
	FANOUT_TEST_KUBECONFIG='$(CLUSTER_KUBECONFIG)' FANOUT_TEST_CONTEXT='$(CLUSTER_CONTEXT)' \
	FANOUT_TEST_IMAGE='$(IMAGE)' FANOUT_TEST_JOBS_IMAGE='$(JOBS_IMAGE)' FANOUT_TEST_RELEASED_IMAGE='$(RELEASED_IMAGE)' \
	FANOUT_TEST_METRICS_DIR='$(METRICS_DIR)' FANOUT_TEST_RESTARTS=200 \
	$(BIN)/pytest -v -rsP --show-capture=stdout tests/cluster \
		tests/monitoring/test_worker_metrics.py::test_restarts_neither_grow_the_metrics_nor_lower_a_counter $(ARGS)

# Renders k8s/ from the chart.
k8s:
	for part in api postgres sweeper workers; do \
		text=$$(helm template fanout helm/fanout --values k8s/values.yaml --show-only templates/$$part.yaml) || exit; \
		printf '%s\n' "$$text" >k8s/$$part.yaml; \
	done

# Pins the image's dependencies. ARGS=--upgrade moves them to the newest that pyproject.toml allows.
lock: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra server --extra ocr --extra s3 --extra xlsx --no-annotate \
		--python-version 3.12 --python-platform linux --custom-compile-command 'make lock' -o requirements.lock $(ARGS)

# pip can search for more than 20 minutes for versions of these extras that go together.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --editable '.[all,dev]'
	touch $@ $(DEMO_INSTALLED)

$(DEMO_INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[$(READER),embedded]'
	touch $@
