PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# The other two environments leave out what is marked slow, to keep CI short.
QUICK ?= -n 2 -m "not slow"

.PHONY: demo test test-oldest test-newest lint install-check checkpoint

demo: $(READY)
	$(BIN)/worldmodels demo --force

test: $(READY)
	$(BIN)/pytest -n 2

# The oldest Python with the least versions that pyproject.toml allows, and the newest Python.
test-oldest test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python -m pytest $(QUICK)

# mypy and import-linter need `envs/` inside the package, as it is once installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -r worldmodels build/lint/ && cp -r envs build/lint/worldmodels/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache worldmodels
	cd build/lint && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

install-check: $(READY)
	bash .ci/install-check

# The model behind SGANGrid2DLearned-v0.
checkpoint: $(READY)
	$(BIN)/worldmodels collect SGANGrid2D-v0 --steps 300000 --out build/grid2d.wmd --force
	$(BIN)/worldmodels fit build/grid2d.wmd --model sgan --out worldmodels/checkpoints/grid2d.wm --force

.venv-%/.ready: pyproject.toml constraints.txt .ci/environment .ci/requirements.py
	PYTHON=$(PYTHON) bash .ci/environment $*
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
