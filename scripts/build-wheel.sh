#!/usr/bin/env bash
# Builds the wheel into build/wheel, as `pip install .` would. It takes the settings of build/ and a
# folder beside it, so that ccache has all objects but those of the extension module.
# Usage: build-wheel.sh PYTHON, where PYTHON has the build requirements of pyproject.toml.
set -euo pipefail
cd "$(dirname "$0")/.."

names='CCACHE|CMAKE_(CXX_COMPILER|CXX_FLAGS|CUDA_ARCHITECTURES|HIP_ARCHITECTURES|UNITY_BUILD|EXE_LINKER_FLAGS)|HADAL_[A-Z_]+'
mapfile -t settings < <(sed -nE "/^HADAL_TESTS:/d; s/^($names):[A-Z]+=(.+)/-Ccmake.define.\1=\3/p" build/CMakeCache.txt)

rm -rf build/wheel
"$1" -m pip wheel --quiet --no-build-isolation --wheel-dir build/wheel -Cbuild-dir=build-wheel \
  "${settings[@]}" .
