#!/bin/sh
# Usage: selftest_on_gpu.sh KERNLET [PLUGIN]. Skips unless the first GPU takes the plugin.
set -eu
[ $# -lt 2 ] || export KERNLET_PLUGIN="$2"
if ! "$1" doctor | grep -q 'chosen for GPU 0'; then
  "$1" doctor
  exit 77
fi
exec "$1" selftest --device cuda
