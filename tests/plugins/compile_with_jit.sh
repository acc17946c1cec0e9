#!/bin/sh
# Usage: compile_with_jit.sh COMMAND FAKE_DRIVER_FOLDER GPU ARGUMENTS...
# Runs the command with the jit plugin and the real NVRTC, on the fake driver. Skipped if there is no NVRTC for that GPU.
command=$1
KERNLET_CACHE_PATH=$(mktemp -d)
trap 'rm -rf "$KERNLET_CACHE_PATH"' EXIT
export KERNLET_CACHE_PATH KERNLET_PLUGIN=jit LD_LIBRARY_PATH="$2${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" FAKE_CUDA="gpus=$3"
shift 3
output=$("$command" "$@" 2>&1)
code=$?
echo "$output"
case $output in *"it needs NVRTC"*) exit 77 ;; esac
exit $code
