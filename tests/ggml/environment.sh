#!/bin/sh
# Makes build/llama.cpp, with conda-forge's llama.cpp for the CPU. KERNLET_LLAMA_CPP names another one to test with.
set -eu
wanted='llama.cpp=9222=cpu*'
environment=$(realpath "$(dirname "$0")/../..")/build/llama.cpp
if [ -n "${KERNLET_LLAMA_CPP:-}" ] || [ "$(cat "$environment/wanted" 2> /dev/null)" = "$wanted" ]; then exit; fi
command -v micromamba > /dev/null || { echo "it needs micromamba, or KERNLET_LLAMA_CPP"; exit 77; }
rm -rf "$environment"
micromamba create --yes --quiet --prefix "$environment" --channel conda-forge "$wanted"
echo "$wanted" > "$environment/wanted"
