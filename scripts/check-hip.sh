#!/usr/bin/env bash
# Compiles and links the HIP back end, and starts the program without a card.
# Usage: check-hip.sh JOBS [CHIPS]
set -euo pipefail
cd "$(dirname "$0")/.."

flags=(-DHADAL_HIP=ON "-DCMAKE_HIP_ARCHITECTURES=${2:-gfx942}")
if [[ ! -x ${ROCM_PATH:-/opt/rocm}/llvm/bin/clang++ ]]; then
  scripts/install-packages.sh hip
  device_libs=$(scripts/fetch-rocm-device-libs.sh)
  flags+=("-DHADAL_HIP_DEVICE_LIBS=$device_libs")
fi

# Beside CUDA, HIP only adds a program, which shares the host code's objects. Without CUDA it would
# take over build/hadal, so it gets a folder of its own.
folder=build/hip program=hadal
if grep --quiet 'hadal_cuda' build/build.ninja; then
  folder=build program=hadal-hip
fi
cmake -S . -B "$folder" -G Ninja "${flags[@]}"
cmake --build "$folder" --parallel "$1" --target "$program"
python3 tests/without_gpu.py --binary "$folder/$program"
python3 scripts/tidy.py --build "$folder" src/backend/gpu/amd/runtime.cc
