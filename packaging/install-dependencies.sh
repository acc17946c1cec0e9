#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing for: build, test or lint. Each includes the one before.
set -eu

wanted="g++ cmake ninja-build libfmt-dev libspdlog-dev libcli11-dev nlohmann-json3-dev"
case "${1:-}" in
  build) ;;
  test) wanted="$wanted catch2 pkg-config" ;;
  lint) wanted="$wanted catch2 pkg-config ccache clang-format-19 clang-tidy-22 clang-22 libclang-rt-22-dev python3-venv" ;;
  *) echo "usage: $0 build|test|lint" >&2; exit 2 ;;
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
