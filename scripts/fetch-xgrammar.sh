#!/usr/bin/env bash
# Prints the folder of XGrammar's sources. The first time, pip downloads them and checks their hash.
set -euo pipefail

version=0.2.9
sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90

cache=${HADAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hadal}
name=xgrammar-$version

download() {
  echo "Downloading $name into $cache"
  work=$(mktemp --directory "$cache/download.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  unset PYTHONPATH # Under `pip install`, it names the environment of that build.
  python3 -m venv "$work/venv"
  echo "xgrammar==$version --hash=sha256:$sha256" >"$work/requirements.txt"
  "$work/venv/bin/pip" download --quiet --no-deps --no-binary xgrammar --dest "$work" \
    --timeout 120 --requirement "$work/requirements.txt" || {
    echo "pip could not download $name. Without a Python package index, unpack its sources and"
    echo "pass CMAKE_FLAGS=-DHADAL_XGRAMMAR_DIR=FOLDER."
    exit 1
  }
  tar --extract --no-same-owner --file "$work/$name.tar.gz" --directory "$work" \
    "$name"/{LICENSE,NOTICE,cpp,include,3rdparty/dlpack/include,3rdparty/picojson}
  # Another build may have got there first.
  mv --no-target-directory "$work/$name" "$cache/$name" || [[ -d $cache/$name ]]
}

mkdir -p "$cache"
[[ -d $cache/$name ]] || download >&2
realpath "$cache/$name"
