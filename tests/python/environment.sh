#!/bin/sh
# Makes build/python, with what the Python tests need.
set -eu
here=$(realpath "$(dirname "$0")")
environment=$here/../../build/python
# The tests and the linter may ask at the same time.
mkdir -p "$environment"
exec 9> "$environment/lock"
flock 9
cmp -s "$here/requirements.txt" "$environment/requirements.txt" && exit
python3 -m venv "$environment"
"$environment/bin/pip" install --quiet --disable-pip-version-check --no-compile --requirement "$here/requirements.txt"
cp "$here/requirements.txt" "$environment"
