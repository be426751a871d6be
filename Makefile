PYTHON ?= python3
BIN := .venv/bin
# Compiling every file of the extras would take most of the install. Python compiles the few that get imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo tutorials notebooks docs quick test pytest test-gpu test-arm lint accuracy clean
.PHONY: fuzz fuzz-exhaustive fuzz-planted fuzz-coverage fuzz-gradients fuzz-numpy fuzz-graphs fuzz-models fuzz-opinfo bench survey survey-candidates bench-carried bench-gradients bench-npbench bench-quantized bench-advice bench-tuning bench-models bench-gpu bench-launch gpu-report

demo: .venv/base
	$(BIN)/python -m cinnpy.demo

# JupyterLab shows a saved SVG only in a notebook that is trusted.
tutorials: .venv/tutorials
	$(BIN)/jupyter trust tutorials/*.ipynb
	$(BIN)/jupyter lab tutorials/01_first_kernel.ipynb --ServerApp.root_dir=.

notebooks: .venv/tutorials
	$(BIN)/python tools/run_notebooks.py tutorials/*.ipynb

docs: .venv/base
	$(BIN)/python tools/write_reference.py

# For between edits: ruff, and the tests of the language and of schedule steps. Those that failed last time go first.
QUICK = $(foreach name,language group lowering bounds printer verifier trace *_steps,$(shell find tests -name 'test_$(name).py'))
quick: .venv/test
	$(BIN)/ruff check .
	$(BIN)/pytest -x --failed-first -n auto --maxprocesses 4 $(QUICK)

test: .venv/test
	$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: .venv/test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# Installs nothing, so it needs no network. FAKE=1 rehearses it over a fake driver.
test-gpu: PYTHON := $(if $(wildcard .venv/test),$(BIN)/python,$(PYTHON))
test-gpu:
	$(PYTHON) -m pytest -m gpu -q -rfE --tb=short $(if $(FAKE),--fake-driver) $(ARGS)

test-arm: | $(BIN)/pip
	$(BIN)/python tools/test_arm.py $(ARGS)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

CASES ?= 30000
STEPS ?= 3
SEED ?= 0
fuzz: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing --cases $(CASES) --seed $(SEED) --jobs $$(getconf _NPROCESSORS_ONLN)

fuzz-exhaustive: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing --exhaustive $(STEPS) --jobs $$(getconf _NPROCESSORS_ONLN)

fuzz-planted: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing.planted --seed $(SEED)

fuzz-coverage: .venv/test
	PYTHONPATH=tests $(BIN)/coverage run -m fuzzing --cases 2000 --seed $(SEED) --interpret --jobs $$(getconf _NPROCESSORS_ONLN)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

fuzz-gradients: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing.gradients --cases $(or $(COUNT),2000) --seed $(SEED)

fuzz-numpy: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing.numpy_mode --cases $(or $(COUNT),2000) --seed $(SEED)

fuzz-graphs: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing.graphs

fuzz-models: .venv/test
	PYTHONPATH=tests $(BIN)/python -m fuzzing.models

# COUNT=5 draws that many cases of each kind for each operator, in place of them all.
fuzz-opinfo: .venv/test
	PYTHONPATH=tests $(BIN)/python -m support.pytorch --seed $(SEED) $(if $(COUNT),--count $(COUNT))

# ONLY="matmul blur" picks sections.
bench: .venv/bench
	$(BIN)/python benchmarks/run.py $(ONLY)

# ONLY="7 12" picks cases by number, and leaves out the low-precision work, which has peers of its own.
survey: .venv/bench
	$(BIN)/python benchmarks/survey.py --seed $(SEED) --count $(or $(COUNT),300) $(ARGS) $(ONLY)
	$(if $(ONLY),,$(BIN)/python benchmarks/quantized.py --seed $(SEED))

survey-candidates: .venv/bench
	$(BIN)/python benchmarks/candidates.py --seed $(SEED) --count $(or $(COUNT),60)

# ONLY="jacobi steps" picks kinds of work.
bench-carried: .venv/bench
	$(BIN)/python benchmarks/carried.py --seed $(SEED) --count $(or $(COUNT),3) $(ARGS) $(ONLY)

# ONLY="attention overhead" picks kinds of work.
bench-gradients: .venv/bench
	$(BIN)/python benchmarks/gradients.py --seed $(SEED) --count $(or $(COUNT),3) $(ARGS) $(ONLY)

# FOLDER is a copy of NPBench. ONLY="gemm lu" picks kernels.
bench-npbench: .venv/bench
	$(BIN)/python benchmarks/npbench.py $(FOLDER) $(ONLY) $(ARGS)

bench-quantized: .venv/bench
	$(BIN)/python benchmarks/quantized.py --seed $(SEED) --count $(or $(COUNT),5) $(ARGS) $(ONLY)

# ONLY="3 7" picks cases by number.
bench-advice: .venv/bench
	$(BIN)/python benchmarks/advice.py --seed $(SEED) --count $(or $(COUNT),30) $(ONLY)

bench-tuning: .venv/bench
	$(BIN)/python benchmarks/tuning.py --seed $(SEED) --count $(or $(COUNT),100) $(ARGS)

# ONLY="decoding ResNet-50" picks sections or models.
bench-models: .venv/bench
	$(BIN)/python benchmarks/models.py $(ONLY)

bench-gpu: .venv/test
	$(BIN)/python benchmarks/gpu.py --seed $(SEED) $(ARGS) $(ONLY)

bench-launch: .venv/test
	$(BIN)/python benchmarks/launch.py

# ONLY="7 attention" picks cases by number or kind.
gpu-report: .venv/test
	$(BIN)/python benchmarks/gpu_report.py --seed $(SEED) --count $(or $(COUNT),100) $(ARGS) $(ONLY)

accuracy: .venv/bench
	$(BIN)/python benchmarks/accuracy.py --step 37

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/test .venv/bench .venv/tutorials: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[$(@F)]'
	@touch $@

clean:
	rm -rf .venv .mypy_cache .ruff_cache .pytest_cache .import_linter_cache
