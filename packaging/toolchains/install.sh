#!/bin/sh
# Usage: install.sh PRESET. Fetches the compilers for portable, aarch64 or windows: conda-forge's go to build/tools.
set -eu
cd "$(dirname "$0")/../.."

from_conda() {
  prefix=$PWD/build/tools/$1
  shift
  [ ! -e "$prefix/.ready" ] || return 0
  command -v micromamba > /dev/null || { echo "kernlet: the release compilers come from conda-forge; install micromamba" >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  # The compiler would write its own folder into every binary.
  find "$prefix/lib/gcc" -name specs -exec sed -i "s|-rpath $prefix/lib||g" {} +
  touch "$prefix/.ready"
}

from_conda linux-x86_64 cuda-version=12.9 cuda-nvcc-tools cuda-nvcc-dev_linux-64 cuda-cudart-dev gxx_linux-64=12 \
  sysroot_linux-64=2.28
case $1 in
  portable) ;;
  aarch64) from_conda linux-aarch64 gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28 ;;
  windows) packaging/install-dependencies.sh windows ;;
  *) echo "usage: $0 portable|aarch64|windows" >&2; exit 2 ;;
esac
