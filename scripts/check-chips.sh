#!/usr/bin/env bash
# Compiles the kernels for the chips that CI leaves out.
# Usage: check-chips.sh JOBS
set -euo pipefail
cd "$(dirname "$0")/.."

if grep --quiet 'hadal_cuda' build/build.ninja; then
  cmake -S . -B build/chips -G Ninja -DHADAL_HIP=OFF -DHADAL_TESTS=OFF -DHADAL_WERROR=ON \
    "-DCMAKE_CUDA_ARCHITECTURES=80;89;100;120f;121"
  cmake --build build/chips --parallel "$1" --target hadal_cuda
  # A descriptor takes an aligned pair of registers. See CopyAsync16With().
  if ! command -v cuobjdump >/dev/null; then
    echo "Skipped the search for illegal instructions: there is no cuobjdump."
  else
    cuobjdump --dump-sass build/hadal >build/chips/kernels.sass
    cuobjdump --dump-sass build/chips/src/backend/gpu/libhadal_cuda.a >>build/chips/kernels.sass
    if grep --extended-regexp 'desc\[UR[0-9]*[13579]\]' build/chips/kernels.sass; then
      echo "The assembler made the illegal instructions above." >&2
      exit 1
    fi
  fi
else
  echo "Skipped NVIDIA's chips: this build has no CUDA."
fi
scripts/check-hip.sh "$1" "gfx90a;gfx942"
