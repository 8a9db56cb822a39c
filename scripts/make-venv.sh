#!/usr/bin/env bash
# Makes a Python virtual environment, unless it is there with the same requirements.
# Usage: make-venv.sh FOLDER REQUIREMENTS
set -euo pipefail
folder=$1 requirements=$2

if [[ -x $folder/bin/python ]] && cmp --silent "$requirements" "$folder/requirements.txt"; then
  exit 0
fi
echo "Installing $requirements into $folder"
python3 -m venv "$folder"
"$folder/bin/pip" install --quiet --no-compile --timeout 120 --requirement "$requirements" || {
  echo "pip could not install $requirements. It needs to reach a Python package index." >&2
  exit 1
}
cp "$requirements" "$folder/requirements.txt"
