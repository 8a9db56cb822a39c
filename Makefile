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

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build run test lint format check-miniatures check-client check-oracles check-all clean \
	configure tools oracles

build: configure
	@cmake --build build --parallel $(JOBS) --target hadal

run: build
	build/hadal serve "$(MODEL)" $(ARGS)

.PHONY: install package check-packages check-page check-hip check-chips browser

install: configure
	@cmake --build build --parallel $(JOBS) --target hadal hadal_library
	cmake --install build $(if $(PREFIX),--prefix "$(PREFIX)")

package: configure
	@scripts/install-packages.sh package
	@cmake --build build --parallel $(JOBS) --target hadal hadal_library
	rm -rf build/packages
	cpack --config build/CPackConfig.cmake

check-packages: package
	python3 tests/packages.py

check-page: build browser
	$(HADAL_CACHE)/browser/bin/python tests/chat_page.py $(ARGS)

check-hip: configure
	scripts/check-hip.sh $(JOBS)

check-chips: configure
	scripts/check-chips.sh $(JOBS)

test: configure
	@cmake --build build --parallel $(JOBS)
	ctest --test-dir build --parallel $(JOBS) --output-on-failure
	python3 tests/smoke.py
	python3 tests/without_gpu.py
	python3 tests/constrained.py

lint: configure tools
	scripts/format.sh --dry-run --Werror
	$(TOOLS)/ruff format --check
	$(TOOLS)/ruff check
	$(TOOLS)/mypy
	python3 scripts/tidy.py --jobs $(JOBS) --cache "$(HADAL_CACHE)/tidy"

format: tools
	scripts/format.sh -i
	$(TOOLS)/ruff format

check-miniatures: build
	python3 tests/miniatures.py --minis "$(MINIS)" --jobs $(JOBS) $(ARGS)

check-client: build tools
	$(TOOLS)/python tests/openai_client.py $(ARGS)

check-oracles: build oracles
	$(ORACLES)/python tests/random_models.py --tools "$(MINIS)/tools" --tiny $(ARGS)
	$(ORACLES)/python tests/perplexity.py $(ARGS)

check-all: test lint check-miniatures check-client check-oracles

clean:
	rm -rf build

configure:
	@scripts/install-packages.sh build
	@if [ ! -f build/build.ninja ] || [ -n "$(strip $(CMAKE_FLAGS))" ]; then \
		cmake -S . -B build -G Ninja $(CMAKE_FLAGS); \
	fi

tools oracles browser:
	@scripts/install-packages.sh $@
	@scripts/make-venv.sh "$(HADAL_CACHE)/$@" tests/requirements-$@.txt
