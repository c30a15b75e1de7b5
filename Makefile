PYTHON ?= python3
# `PROFILE=dev` rebuilds faster and runs slower.
PROFILE ?= release
VENV := .venv
PY := $(VENV)/bin/python
OLDEST_ORT := 1.27.0
# Packages for this machine go in dist, and those of a chosen variant in a folder of its name.
DIST := dist/$(ORT_MLX_VARIANT)
EXAMPLE := --manifest-path examples/rust/Cargo.toml
# Optimizing the crate a second time would take minutes, and its unit tests take seconds without.
UNIT_TESTS := cargo test --locked --profile $(PROFILE) --lib --config profile.release.package.ort-mlx.opt-level=0
# The checks of other systems' packages still run on this system's own build.
NATIVE := ORT_MLX_VARIANT= ORT_MLX_PREFIX=
export PYTHON
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo bench bench-operators test test-gpu test-models test-oldest test-package test-host soak build wheel lint check-abi clean
.PHONY: archive test-examples test-macos-wheels test-cuda-wheel lint-workflow

demo: build
	$(PY) examples/embed.py

test: build $(VENV)/dev.stamp
	$(UNIT_TESTS)
	$(PY) -m pytest -q -n logical --dist worksteal

# The suite with device=gpu alone. It fails if MLX has no GPU.
test-gpu: build $(VENV)/dev.stamp
	ORT_MLX_TEST_DEVICES=gpu $(PY) -m pytest -q -n logical --dist worksteal $(ARGS)

test-models: build $(VENV)/dev.stamp
	$(PY) -m pytest -q -m models

# The provider's own tests on the oldest host that it supports. That host lacks the host evaluator's
# opsets, and its CPU provider gives other answers than later ones for the decoder's Attention.
test-oldest: build $(VENV)/dev.stamp
	$(PY) -m pip install -q --no-deps --upgrade --target target/oldest-ort onnxruntime==$(OLDEST_ORT)
	PYTHONPATH=target/oldest-ort $(PY) -m pytest -q -n logical --dist worksteal tests/runtime tests/rewrites tests/ops/test_control_flow.py \
		tests/models/test_small_models.py --ignore tests/runtime/test_host_evaluator.py \
		--ignore tests/runtime/test_decoder.py

soak: build $(VENV)/dev.stamp
	$(PY) -m pytest -q -m soak

test-package: build wheel
	$(PY) -m pytest -q -m package

# Takes flags in ARGS; see docs/performance.md.
bench: build $(VENV)/dev.stamp
	$(PY) bench/run.py $(ARGS)

bench-operators: build $(VENV)/dev.stamp
	$(PY) bench/operators.py $(ARGS)

build: $(VENV)/demo.stamp
	$(PY) tools/build_library.py $(PROFILE)

wheel: $(VENV)/dev.stamp
	rm -f $(DIST)/*.whl
	$(PY) -m build --wheel --no-isolation --outdir $(DIST)

archive: $(VENV)/demo.stamp
	rm -f $(DIST)/*.tar.gz
	$(PY) tools/package.py $(DIST)

test-macos-wheels:
	$(MAKE) build $(NATIVE)
	$(MAKE) wheel ORT_MLX_VARIANT=macos14
	$(MAKE) wheel ORT_MLX_VARIANT=macos26
	$(PY) -m pytest -q -m macos_wheels tests/packaging

test-cuda-wheel:
	$(MAKE) build $(NATIVE)
	$(MAKE) wheel ORT_MLX_VARIANT=cuda13
	$(PY) -m pytest -q -m cuda_wheel tests/packaging

lint: $(VENV)/dev.stamp
	cargo fmt --check
	cargo clippy --locked --profile $(PROFILE) --all-targets -- -D warnings
	cargo fmt --check $(EXAMPLE)
	cargo clippy --locked $(EXAMPLE) --target-dir target/example -- -D warnings
	$(PY) -m ruff format --check
	$(PY) -m ruff check
	$(PY) -m mypy

lint-workflow: target/actionlint
	target/actionlint/bin/actionlint

target/actionlint:
	micromamba create -q -y --no-deps -p $(CURDIR)/$@ -c conda-forge actionlint

# Needs micromamba, unless ORT_INCLUDE_DIR names a folder with ONNX Runtime 1.24's headers.
ORT_INCLUDE_DIR ?= target/ort-headers/include/onnxruntime/core/session
check-abi: $(ORT_INCLUDE_DIR)
	ORT_INCLUDE_DIR=$(ORT_INCLUDE_DIR) $(UNIT_TESTS) -- --ignored abi_check

test-host: build $(VENV)/dev.stamp $(ORT_INCLUDE_DIR)
	ORT_INCLUDE_DIR=$(ORT_INCLUDE_DIR) $(PY) -m pytest -q -m host

test-examples: build archive $(VENV)/dev.stamp $(ORT_INCLUDE_DIR)
	ORT_INCLUDE_DIR=$(ORT_INCLUDE_DIR) $(PY) -m pytest -q -m examples tests/packaging

target/ort-headers/include/onnxruntime/core/session:
	micromamba create -q -y --no-deps -p $(CURDIR)/target/ort-headers -c conda-forge 'onnxruntime-cpp=1.24.2=*cpu'

# Clearing drops whatever a failed attempt with another Python left. `make build` adds the library.
$(VENV)/demo.stamp: requirements-demo.txt
	@$(PYTHON) tools/check_python.py
	$(PYTHON) -m venv --clear $(VENV)
	$(PY) -m pip install -q -r $<
	HATCH_BUILD_NO_HOOKS=1 $(PY) -m pip install -q -e .
	touch $@

$(VENV)/dev.stamp: requirements-dev.txt $(VENV)/demo.stamp
	$(PY) -m pip install -q -r $<
	touch $@

clean:
	rm -rf target dist $(VENV) python/nvidia python/ort_mlx/include python/ort_mlx/lib
