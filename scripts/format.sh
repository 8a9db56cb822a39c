#!/usr/bin/env bash
# Runs clang-format, with the given options, on every C++ and CUDA file.
set -euo pipefail
cd "$(dirname "$0")/.."

find examples include src \( -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu' \) \
  -exec clang-format-19 "$@" {} +
