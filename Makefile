# The everyday commands. docs/contributing.md describes them.

MODEL ?= examples/toy-v4
ARGS ?=
CMAKE_FLAGS ?=
MINIS ?= ../shared/minis
JOBS ?= $(shell scripts/count-jobs.sh)

# Virtual environments, and the record of the sources that clang-tidy has passed.
export HADAL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hadal

TOOLS := $(HADAL_CACHE)/tools/bin
ORACLES := $(HADAL_CACHE)/oracles/bin
SANITIZER_FLAGS := -G Ninja -DCMAKE_CXX_COMPILER=clang++-19 -DHADAL_CUDA=OFF -DHADAL_TESTS=OFF

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build run package test lint format clean configure configure-sanitizers set-up-checks \
	browser oracles router tools wheel fuzz-briefly check-all check-agents check-chips check-client \
	check-deploy check-faults check-fuzz check-hip check-miniatures check-oracles check-packages \
	check-page check-python check-ranks check-router check-sanitizers check-soak \
	coders check-coders check-emulated check-gguf check-images check-tiers \
	check-kills check-restarts check-split

build: configure
	@cmake --build build --parallel $(JOBS) --target hadal hadal_library

run: build
	build/hadal serve "$(MODEL)" $(ARGS)

package: build
	@scripts/install-packages.sh package
	rm -rf build/packages
	cpack --config build/CPackConfig.cmake

test: configure
	@cmake --build build --parallel $(JOBS)
	ctest --test-dir build --parallel $(JOBS) --output-on-failure
	python3 tests/smoke.py
	python3 tests/bench.py
	python3 tests/commands.py
	python3 tests/terminal.py
	python3 tests/without_gpu.py
	python3 tests/constrained.py
	python3 tests/operations.py
	python3 tests/disk_cache.py --jobs $(JOBS)

lint: configure tools
	scripts/format.sh --dry-run --Werror
	$(TOOLS)/ruff format --check
	$(TOOLS)/ruff check
	$(TOOLS)/mypy
	python3 scripts/tidy.py --jobs $(JOBS)

format: tools
	scripts/format.sh -i
	$(TOOLS)/ruff format

MINIATURES = python3 tests/miniatures.py --minis "$(MINIS)" --jobs $(JOBS)

check-miniatures: build
	$(MINIATURES) --only safetensors $(ARGS)

check-tiers: build
	$(MINIATURES) --only safetensors --device cpu --chunks default --tiers disk

# GGUF_CHECKS= narrows the two slower runs.
GGUF_MINIATURES = $(MINIATURES) --only gguf --chunks default
SOME_CHECKS = $(if $(GGUF_CHECKS),--checks $(GGUF_CHECKS))

check-gguf: build
	$(GGUF_MINIATURES) --device cpu --tiers disk
	$(GGUF_MINIATURES) --device reference $(SOME_CHECKS)
	$(GGUF_MINIATURES) --device cpu --flags="--tp 2" $(SOME_CHECKS)

check-images: build tools
	$(TOOLS)/python tests/images.py --minis "$(MINIS)" $(ARGS)

check-agents: build tools
	$(TOOLS)/python tests/agent_clients.py --minis "$(MINIS)" $(ARGS)

check-faults: build
	python3 "$(MINIS)/../faults/clients.py" build/hadal "$(MINIS)"
	python3 "$(MINIS)/../faults/stress.py" build/hadal "$(MINIS)"

check-deploy: build
	python3 tests/deploy.py

check-client: build tools
	$(TOOLS)/python tests/openai_client.py $(ARGS)

check-oracles: build oracles
	$(ORACLES)/python tests/random_models.py --tools "$(MINIS)/tools" --tiny $(ARGS)
	$(ORACLES)/python tests/perplexity.py $(ARGS)
	$(ORACLES)/python tests/outside_clients.py $(ARGS)

check-packages: package
	python3 tests/packages.py

check-page: build browser
	$(HADAL_CACHE)/browser/bin/python tests/chat_page.py $(ARGS)

check-coders: build coders
	$(HADAL_CACHE)/coders/bin/python tests/coding_agents.py $(ARGS)

check-python: build tools wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel.sh $(HADAL_CACHE)/wheel/bin/python
	$(HADAL_CACHE)/wheel/bin/python tests/python_package.py --minis "$(MINIS)"
	python3 scripts/tidy.py --build build-wheel src/library/python

check-hip: configure tools
	scripts/check-hip.sh $(JOBS)

check-chips: build tools
	scripts/check-chips.sh $(JOBS)

check-emulated: configure tools
	@scripts/install-packages.sh emulation
	@cmake -S . -B build-emulated -G Ninja -DHADAL_EMULATE_GPU=ON
	@cmake --build build-emulated --parallel $(JOBS) --target hadal emulation_test
	build-emulated/emulation_test
	build-emulated/hadal selftest --device cuda $(ARGS)

fuzz-briefly: configure
	@scripts/install-packages.sh sanitizers
	@cmake --build build --parallel $(JOBS) --target fuzzers
	python3 tests/fuzz.py --build build --runs 20000 --seed 1 --jobs $(JOBS) $(ARGS)

check-fuzz: configure-sanitizers
	@cmake --build build/address --parallel $(JOBS) --target fuzzers
	python3 tests/fuzz.py --jobs $(JOBS) $(ARGS)

check-soak: build
	python3 tests/soak.py $(ARGS)

check-sanitizers: configure-sanitizers
	@for folder in build/address build/thread; do \
		cmake --build $$folder --parallel $(JOBS) --target hadal && \
		python3 tests/soak.py --binary $$folder/hadal --sanitized --streams 32 --seconds 60 \
			--cases 8 --flags="--threads 2" $(ARGS) || exit; \
	done

RANK_MINIATURES = $(MINIATURES) --only safetensors --device cpu --chunks 100

check-ranks: build
	python3 tests/ranks.py
	python3 tests/plans.py
	$(RANK_MINIATURES) --flags="--tp 2"
	$(RANK_MINIATURES) --flags="--tp 4" $(if $(TP4_MODELS),--models $(TP4_MODELS))
	$(RANK_MINIATURES) --flags="--tp 4 --dp 4 --ep 4 --enable-dp-attention"

check-router: build router
	$(HADAL_CACHE)/router/bin/python tests/router.py --minis "$(MINIS)" $(ARGS)

check-restarts: build
	python3 tests/disk_cache.py --checks restart --minis "$(MINIS)" --jobs $(JOBS) $(ARGS)

check-kills: build
	python3 tests/disk_cache.py --checks kills --kills 200 $(ARGS)

SPLIT = $(HADAL_CACHE)/router/bin/python tests/disaggregation.py --minis "$(MINIS)" --jobs $(JOBS)

check-split: build router
	$(SPLIT) $(ARGS)
	$(if $(ARGS),,$(SPLIT) --no-faults --in-turns --ranks 2:1 1:4)

check-all: test lint check-miniatures check-tiers check-agents check-faults check-client check-oracles \
	check-packages check-page check-python check-coders check-hip check-chips check-ranks check-router \
	check-soak check-sanitizers check-fuzz check-deploy check-images check-emulated check-gguf \
	check-kills check-restarts check-split

clean:
	rm -rf build build-emulated build-wheel

configure:
	@scripts/install-packages.sh build
	@if [ ! -f build/build.ninja ] || [ -n "$(strip $(CMAKE_FLAGS))" ]; then \
		cmake -S . -B build -G Ninja $(CMAKE_FLAGS); \
	fi

configure-sanitizers: configure
	@scripts/install-packages.sh sanitizers
	@cmake -S . -B build/address $(SANITIZER_FLAGS) -DHADAL_SANITIZE=address,undefined
	@cmake -S . -B build/thread $(SANITIZER_FLAGS) -DHADAL_SANITIZE=thread

# What the checks of .ci/run would each install for themselves.
set-up-checks: tools browser wheel router
	@for group in sanitizers package; do scripts/install-packages.sh $$group || exit; done

tools oracles browser router wheel coders:
	@scripts/install-packages.sh $@
	@scripts/make-venv.sh "$(HADAL_CACHE)/$@" tests/requirements-$@.txt
