#!/bin/sh
# Usage: run.sh PACKAGES FAKE_DRIVER [PYTEST OPTIONS]. Tests the ggml backend in those archives with a stock llama.cpp.
set -eu
here=$(realpath "$(dirname "$0")")
KERNLET_PACKAGES=$(realpath "$1")
KERNLET_FAKE_DRIVER=$(realpath "$2")
KERNLET_LLAMA_CPP=${KERNLET_LLAMA_CPP:-$here/../../build/llama.cpp}
shift 2
[ -d "$KERNLET_LLAMA_CPP" ] || { echo "it needs llama.cpp, which environment.sh installs"; exit 77; }
export KERNLET_PACKAGES KERNLET_FAKE_DRIVER KERNLET_LLAMA_CPP
cd "$here"
../../build/python/bin/python -B -m pytest -p no:cacheprovider "$@"
