#!/bin/sh
# Usage: run.sh FUZZER PARSER [LIBFUZZER_FLAGS]. Without flags it is a short run, the same every time.
set -eu
fuzzer=$1 seeds=$(dirname "$0")/seeds/$2
export KERNLET_FUZZ_PARSER="$2"
shift 2
[ $# -gt 0 ] || set -- -seed=1 -runs=30000
corpus=$(mktemp -d)
trap 'rm -rf "$corpus"' EXIT
KERNLET_THREADS=1 "$fuzzer" -timeout=10 -malloc_limit_mb=256 -verbosity=0 -print_final_stats=1 "$@" "$corpus" "$seeds"
