#!/bin/sh
# Usage: old_toolkit.sh CMAKE. With a toolkit that is too old, the build has the core alone and says why.
set -eux
cmake=$1
source=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for version in 12.0 12.3; do
  mkdir -p $version/bin
  printf '#!/bin/sh\necho "Cuda compilation tools, release %s, V%s.140"\n' $version $version > $version/bin/nvcc
  chmod +x $version/bin/nvcc
  CUDA_HOME=$work/$version "$cmake" -S "$source" -B build > log 2>&1
  grep -F "they need CUDA 12.4 or later, and $work/$version/bin/nvcc is of CUDA $version" log
  grep -x plugins= build/release.txt
done

if "$cmake" build -DKERNLET_NVCC="$work/12.0/bin/nvcc" -DKERNLET_PLUGINS=sm90 > log 2>&1; then exit 1; fi
tr -s ' \n' ' ' < log | grep -F "sm90, but they need CUDA 12.4 or later"
