PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint install-check checkpoint

demo: $(READY)
	$(BIN)/worldmodels demo --force

test: $(READY)
	$(BIN)/pytest -n 2

# mypy and import-linter need `envs/` inside the package, as it is once installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -r worldmodels build/lint/ && cp -r envs build/lint/worldmodels/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache worldmodels
	cd build/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

install-check: $(READY)
	bash .ci/install-check

# The model behind SGANGrid2DLearned-v0.
checkpoint: $(READY)
	$(BIN)/worldmodels collect SGANGrid2D-v0 --steps 300000 --out build/grid2d.wmd --force
	$(BIN)/worldmodels fit build/grid2d.wmd --model sgan --out worldmodels/checkpoints/grid2d.wm --force

$(READY): .python-version pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
