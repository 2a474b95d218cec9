PYTHON ?= python3
BIN := .venv/bin
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard csrc/*.cpp csrc/*/*)

.PHONY: demo test lint bench reproduce gpu sanitize

demo: .venv/.core
	$(BIN)/fastdiff demo --out demo/$$(date +%Y%m%d-%H%M%S)

# Most tests keep one core busy, so two run at once. The engine's tests set their own thread counts.
# Byte-compiling first saves each subprocess from doing so where PYTHONDONTWRITEBYTECODE is set.
test: .venv/.dev
	$(BIN)/python -m compileall -q fastdiff
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench
	$(BIN)/pytest benchmarks --benchmark-autosave --benchmark-columns=min,median,rounds

# The papers' tables. See docs/papers.md.
DATA ?= ../shared/data
SCALE ?= miniature
reproduce: .venv/.dev
	$(BIN)/python -m benchmarks.papers $(DATA) --scale $(SCALE)

# Every GPU test and benchmark. It installs nothing, so that it runs with no network. It fails without a GPU.
OUT ?= results/gpu
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu.run_all $(OUT)

# The native tests, on a copy of the package whose engine is built with AddressSanitizer.
sanitize: .venv/.dev
	rm -rf build/asan && mkdir -p build/asan && cp -RL fastdiff tests build/asan && rm build/asan/fastdiff/_C.*.so
	$(BIN)/cmake -S . -B build/asan/cmake -GNinja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
		-DCMAKE_BUILD_TYPE=Release -DFASTDIFF_SANITIZE=ON -DFASTDIFF_HOST_ONLY=ON \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/build/asan/fastdiff \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python
	$(BIN)/cmake --build build/asan/cmake
	cd build/asan && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		../../$(BIN)/python -m pytest -q --capture=sys -c /dev/null --rootdir . tests/ops/backends/test_native.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: EXTRAS :=
.venv/.dev: EXTRAS := [dev]
.venv/.bench: EXTRAS := [dev,bench]
.venv/.core .venv/.dev .venv/.bench: $(BUILD_FILES) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.$(EXTRAS)' --config-settings=cmake.define.FASTDIFF_HOST_ONLY=ON
	touch $@
