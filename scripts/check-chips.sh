#!/usr/bin/env bash
# Compiles the kernels for the chips that CI leaves out.
# Usage: check-chips.sh JOBS
set -euo pipefail
cd "$(dirname "$0")/.."

if grep --quiet 'hadal_cuda' build/build.ninja; then
  cmake -S . -B build/chips -G Ninja -DHADAL_HIP=OFF -DHADAL_TESTS=OFF -DHADAL_WERROR=ON \
    "-DCMAKE_CUDA_ARCHITECTURES=80;89;100;120f;121"
  cmake --build build/chips --parallel "$1" --target hadal_cuda
else
  echo "Skipped NVIDIA's chips: this build has no CUDA."
fi
scripts/check-hip.sh "$1" "gfx90a;gfx942"
