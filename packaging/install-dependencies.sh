#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing for a job.
set -eu

wanted="g++ cmake ninja-build libfmt-dev libspdlog-dev libcli11-dev nlohmann-json3-dev"
for_tests="catch2 pkg-config python3-venv hdf5-tools netcdf-bin"
case "${1:-}" in
  build) ;;
  dist) wanted="$wanted python3" ;;
  windows) wanted="$wanted python3 g++-mingw-w64-x86-64-posix llvm-19" ;;
  test) wanted="$wanted $for_tests" ;;
  lint) wanted="$wanted $for_tests ccache clang-format-19 clang-tidy-22 clang-22 libclang-rt-22-dev abigail-tools mono-mcs"
    command -v cargo > /dev/null || wanted="$wanted cargo" ;;
  emulators) wanted="$wanted $for_tests qemu-user wine wine64 clang-22 lld-22" ;;
  *) echo "usage: $0 build|dist|windows|test|lint|emulators" >&2; exit 2 ;;
esac

if ! command -v apt-get >/dev/null; then
  echo "kernlet: this system has no apt-get, so nothing is installed. The build needs the equivalents of: $wanted" >&2
  exit 0
fi

missing=""
for package in $wanted; do
  # A package may have been renamed, and be provided by another.
  dpkg-query -W -f='${db:Status-Abbrev} ${Package}, ${Provides},\n' | grep '^ii' |
    grep -qF -e " $package," -e " $package (" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "kernlet: installing with apt-get:$missing" >&2
as_root=""
if [ "$(id -u)" -ne 0 ]; then
  command -v sudo >/dev/null || { echo "kernlet: that needs root. As root, run: apt-get install$missing" >&2; exit 1; }
  as_root=sudo
fi
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
