#!/bin/sh
# Usage: if_gpu.sh KERNLET PLUGIN COMMAND...
set -eu
[ "$2" = auto ] || export KERNLET_PLUGIN="$2"
if ! "$1" doctor | grep -q 'chosen for GPU 0'; then
  "$1" doctor
  exit 77
fi
shift 2
exec "$@"
