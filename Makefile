PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
LENS := .venv-lens/bin
IN_PARALLEL := --numprocesses logical --maxprocesses 4 --dist worksteal
PYTEST := $(BIN)/pytest $(IN_PARALLEL)

.PHONY: bench calibrate demo docs notebooks test test-remote test-devices test-lowest quick lint

demo: .venv/installed
	$(BIN)/vlmscope study

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/speed.py

calibrate: .venv/installed
	$(BIN)/python benchmarks/calibration.py
	$(BIN)/python benchmarks/trained_models.py

notebooks: .venv-lens/installed .venv-ndif/installed
	$(BIN)/python tests/remote/prepare.py build/remote
	$(BIN)/python notebooks/execute.py $(filter-out %remote-and-lens.ipynb,$(wildcard notebooks/*.ipynb))
	tests/remote/isolated $(LENS)/python tests/remote/serving.py $(LENS)/python notebooks/execute.py notebooks/*remote-and-lens.ipynb

docs: .venv/installed
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs --doctree-dir build/doctrees . build/site

test: lint docs .venv-lens/installed
	$(PYTEST) -m "not lens"
	$(LENS)/python -m pytest $(IN_PARALLEL) -m lens

test-remote: .venv/installed .venv-ndif/installed
	$(BIN)/python tests/remote/prepare.py build/remote
	tests/remote/isolated $(BIN)/pytest tests/remote --basetemp build/remote/tmp -rP --show-capture stdout

test-devices: .venv/installed
	for setup in one sharded reversed one+mps one+bfloat16 one+autocast sharded+bfloat16+autocast; do \
		PRETEND=$$setup $(PYTEST) tests/devices tests/engine/test_invariants.py -m "not real" $(ONLY) || exit 1; \
	done

# uv can resolve the lowest versions that pyproject.toml allows, which pip cannot. The oldest jaxtyping's pytest
# plug-in starts too late to check shapes, so the usual options are dropped.
test-lowest: .venv/installed
	$(BIN)/uv venv --clear --seed --python $(BIN)/python .venv-$@
	$(BIN)/uv pip install --python .venv-$@ --resolution lowest-direct --editable .
	$(BIN)/uv pip freeze --python .venv-$@ --exclude-editable --exclude fsspec > .venv-$@/held.txt
	$(BIN)/uv pip install --python .venv-$@ --constraints .venv-$@/held.txt --editable ".[test]"
	.venv-$@/bin/pytest $(IN_PARALLEL) -o addopts= -k "not shapes_are_enforced" -m "not real and not lens" $(ONLY)

quick: .venv/installed
	$(PYTEST) -m "not real and not slow and not lens"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python docs/public.py

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	$(BIN)/pip install --upgrade "transformers<6"
	touch $@

# TransformerLens and SAELens hold transformers back. This environment has only what they add or replace, and takes
# the rest, such as torch, from .venv.
.venv-lens/installed: .venv/installed
	$(BIN)/python -m venv --clear .venv-lens
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(LENS)/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	$(LENS)/pip install --editable ".[lens,sae]"
	touch $@

# The server has its own Python, and no vlmscope.
.venv-ndif/installed:
	$(CONDA) create --yes --prefix $(CURDIR)/.venv-ndif --channel conda-forge python=3.12 pip redis-server seaweedfs
	.venv-ndif/bin/pip install "ndif[api,ray]==0.1.2" nnsight==0.8.1 "transformers==5.23.*" torch torchvision pillow einops
	touch $@

# The peers hold transformers back, so they get an environment of their own.
.venv-bench/installed: pyproject.toml
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --editable ".[bench]"
	touch $@
