#!/bin/sh
# Usage: run.sh PACKAGES FAKE_DRIVER [PYTEST OPTIONS]. Tests the wheels in that folder, as pip installs them.
set -eu
here=$(realpath "$(dirname "$0")")
tools=$here/../../build/python/bin
packages=$1
KERNLET_FAKE_DRIVER=$(realpath "$2")
shift 2
PYTHONPATH=$(mktemp -d)
trap 'rm -rf "$PYTHONPATH"' EXIT
export PYTHONPATH KERNLET_FAKE_DRIVER
# Several tests start processes that import PyTorch. Without a bytecode cache each of them compiles it from source.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="$tools/../bytecode"
"$tools/pip" install --quiet --disable-pip-version-check --no-index --find-links "$packages" --prefix "$PYTHONPATH/prefix" \
  kernlet kernlet-ggml kernlet-msm $(find "$packages" -name 'kernlet_msm_sm*.whl')
mv "$PYTHONPATH"/prefix/lib*/python*/site-packages/* "$PYTHONPATH"
cd "$here"
"$tools/python" -m pytest -p no:cacheprovider "$@"
