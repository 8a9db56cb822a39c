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
"$folder/bin/pip" install --quiet --no-compile --requirement "$requirements"
cp "$requirements" "$folder/requirements.txt"
