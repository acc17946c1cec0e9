#!/bin/sh
# Install into a root of our own, which is told that it has the C and C++ runtime.
. "$(dirname "$0")/common.sh"

command -v dpkg-deb || skip "it needs dpkg"
architecture=$(dpkg --print-architecture)
mkdir -p root/var/lib/dpkg
for runtime in libc6 libstdc++6; do
  printf 'Package: %s\nStatus: install ok installed\nVersion: 2.28\nArchitecture: %s\nMaintainer: -\nDescription: -\n\n' \
    $runtime "$architecture"
done > root/var/lib/dpkg/status
in_root() { PATH=$PATH:/usr/sbin:/sbin dpkg --root=root --force-not-root --log=/dev/null "$@"; }
deb() { echo "$dist/$1"_*_"$architecture".deb; }

test "$(dpkg-deb --contents "$(deb kernlet-core)" | awk '{ print $2, $4, $5 }' | sort -u | wc -l)" = 1  # One owner and time.
dpkg-deb --contents "$(deb kernlet-core)" | grep '^-rwxr-xr-x root/root .*/usr/bin/kernlet$'
in_root --install "$(deb kernlet-core)"
grep -F "The ggml authors" root/usr/share/doc/kernlet-core/copyright
root/usr/bin/kernlet demo --device cpu
stop_without_plugin sm90
test "$(advised_command root/usr/bin/kernlet)" = "sudo apt install ./$(basename "$(deb kernlet-sm90)")"
dpkg-deb --field "$(deb kernlet)" Depends | grep kernlet-core | grep kernlet-sm90
dpkg-deb --field "$(deb kernlet-sm90)" Depends | grep -F "kernlet-core (<< "

in_root --install "$(deb kernlet-sm90)"
test -z "$(in_root --verify kernlet-core kernlet-sm90)"
with_gpu 9.0 root/usr/bin/kernlet doctor --warm | grep -F "uses sm90"
in_root --remove kernlet-core 2>&1 | grep -F "kernlet-sm90 depends on kernlet-core"
in_root --purge kernlet-sm90
test ! -e root/usr/lib/kernlet
in_root --purge kernlet-core
test ! -e root/usr
