# Any Python 3 installs uv into .tools. uv finds or downloads the interpreter that each environment needs.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin

# Without cached bytecode, every process would recompile torch's Python modules.
unexport PYTHONDONTWRITEBYTECODE

# $(call create_environment,DIRECTORY,PYTHON_VERSION). A pyenv shim runs only the version in PYENV_VERSION.
VENV := $(UV) venv --quiet --clear --seed
create_environment = PYENV_VERSION=$(2) $(VENV) --no-python-downloads --python $(2) $(1) 2> /dev/null || \
	$(VENV) --managed-python --python $(2) $(1) || { \
	echo "Python $(2) was not found or downloaded: install it (https://www.python.org/downloads/) and run make again." >&2; \
	exit 1; }

.PHONY: demo environments test test-slow test-checkpoints test-optimum test-gpu-image test-latest-python lint constraints bench bench-prediction bench-text bench-quality
.PRECIOUS: .venv/installed-%

# These targets share the cores in .ci/run, where idle OpenMP threads would spin.
test test-gpu-image test-latest-python: export OMP_NUM_THREADS = 1

demo: .venv/installed-demo
	$(BIN)/python examples/demo_data.py
	$(BIN)/clozekit run examples/demo.toml --out runs/demo --overwrite

environments: .venv/installed-test .venv/installed-lint tests/runtimes/node_modules \
	.tools/gpu-image/installed .tools/latest-python/installed

# Files run in alphabetical order, so the short files of tests/unit are last and the workers finish together.
test: .venv/installed-test tests/runtimes/node_modules
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-slow: .venv/installed-test
	$(BIN)/pytest -m slow

test-checkpoints: .venv/installed-test
	$(BIN)/pytest -m checkpoints

# Optimum requires transformers 4, so it has its own environment.
test-optimum: .venv/installed-test .tools/optimum/installed
	OPTIMUM_PYTHON=.tools/optimum/bin/python $(BIN)/pytest tests/parity/test_onnx_runtimes.py -k optimum

# Runs benchmarks/gpu.sh on a CPU, with the Python and the libraries of a GPU image. -k selects the CPU
# counterparts of the GPU tests.
test-gpu-image: .tools/gpu-image/installed
	PYTHON=.tools/gpu-image/bin/python PYTEST_ADDOPTS="-k 'test_attention or test_logits_and_gradients'" \
		benchmarks/gpu.sh runs/gpu-image cpu \
		--jobs roberta-mini --steps 2 --batch-size 1 --implementations clozekit reference-tuned

# Tests an installation without extras on the latest Python.
test-latest-python: .tools/latest-python/installed
	.tools/latest-python/bin/clozekit run tests/smoke.toml --out runs/latest-python --overwrite

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# CUDA packages are excluded, because each torch build pins its own versions.
constraints: | $(UV)
	echo '# The tested versions, written by `make constraints`. Use with: pip install --constraint constraints.txt' > constraints.txt
	$(UV) pip compile --quiet --all-extras --no-annotate --no-header pyproject.toml | grep -vE '^(nvidia|cuda|triton)' >> constraints.txt

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed.training $(ARGS)
	$(if $(CLOZEKIT_DATA),$(BIN)/python -m benchmarks.speed.commands)
	$(if $(CLOZEKIT_DATA),$(BIN)/python -m benchmarks.speed.time_to_quality)

bench-prediction: .venv/installed-bench .tools/openvino/installed
	$(BIN)/python -m benchmarks.speed.prediction $(ARGS)

bench-text: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed.tokenization $(ARGS)

bench-quality: .venv/installed-bench
	$(BIN)/python -m benchmarks.quality.finetuning $(ARGS)

# This runs outside the repository, where pyenv does not require the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv '$(CURDIR)/.tools'
	.tools/bin/pip install --quiet uv

.venv/created: .python-version | $(UV)
	@$(call create_environment,.venv,$(shell cat .python-version))
	touch $@

.venv/installed-%: pyproject.toml constraints.txt .venv/created
	$(UV) pip install --quiet --python .venv --constraint constraints.txt --editable '.[$*]'
	touch $@

.tools/gpu-image/installed: benchmarks/requirements-gpu-image.txt | $(UV)
	@$(call create_environment,$(@D),3.12)
	$(UV) pip install --quiet --python $(@D) --requirement $<
	touch $@

.tools/optimum/installed: | $(UV)
	@$(call create_environment,$(@D),$(shell cat .python-version))
	$(UV) pip install --quiet --python $(@D) 'optimum-onnx[onnxruntime]' sentence-transformers
	touch $@

.tools/openvino/installed: benchmarks/requirements-openvino.txt | $(UV)
	@$(call create_environment,$(@D),$(shell cat .python-version))
	$(UV) pip install --quiet --python $(@D) --requirement $<
	touch $@

# Without npm, the transformers.js test is skipped. The install scripts would only download CUDA libraries.
tests/runtimes/node_modules: tests/runtimes/package.json
	if command -v npm; then npm install --prefix $(@D) --silent --ignore-scripts --no-package-lock && touch $@; fi

.tools/latest-python/installed: pyproject.toml | $(UV)
	@$(call create_environment,$(@D),3.15)
	$(UV) pip install --quiet --python $(@D) --editable .
	touch $@
