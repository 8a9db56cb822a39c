#!/usr/bin/env bash
# Prints the folder of ROCm's device libraries, for compiling HIP with a distribution's Clang 19.
# Debian 12's are too old for gfx942, so the first time micromamba takes them from conda-forge.
set -euo pipefail

version=6.4.3
cache=${HADAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hadal}
prefix=$cache/rocm-device-libs-$version
bitcode=$prefix/lib/amdgcn/bitcode

if [[ ! -f $bitcode/ocml.bc ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "Compiling HIP needs ROCm, or micromamba to fetch its device libraries." >&2
    exit 1
  fi
  rm -rf "$prefix"
  micromamba create --yes --quiet --no-deps --override-channels --channel conda-forge \
    --prefix "$prefix" "rocm-device-libs=$version" >&2
fi
realpath "$bitcode"
