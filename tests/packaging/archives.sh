#!/bin/sh
# Unpack the core, move it, then add and remove each plugin.
. "$(dirname "$0")/common.sh"

(cd "$dist" && sha256sum --check --quiet SHA256SUMS)
core=$(echo "$dist"/kernlet-core-*-linux-"$(uname -m)".tar.gz)
mkdir first
tar -xf "$core" -C first
mv first "my prefix"
kernlet="$work/my prefix/bin/kernlet"
test -s "my prefix/share/doc/kernlet/NOTICE"
"$kernlet" doctor | grep -F "Plugins in $work/my prefix/lib/kernlet: none"
"$kernlet" demo --device cpu

for pair in 61:6.1 70:7.0 75:7.5 80:8.0 80:8.6 87:8.7i 89:8.9 90:9.0 100:10.0 120:12.0; do
  name=sm${pair%:*} gpu=${pair#*:}
  with_gpu "$gpu" "$kernlet" doctor | tee advice | grep -F "install the package kernlet-$name"
  archive=$(echo "$core" | sed "s/kernlet-core-/kernlet-$name-/")
  test -e "$archive" || continue
  test $(($(stat -c %s "$core") + $(stat -c %s "$archive"))) -le 5000000
  (cd "$dist" && sh -c "$(sed -n 's/^  to install it: //p' "$work/advice")")
  with_gpu "$gpu" "$kernlet" doctor --warm | grep -F "uses $name"
  tar -tf "$archive" | (cd "my prefix" && xargs rm)
done
test "$(cd "my prefix" && find . ! -type d | sort)" = "$(tar -tf "$core" | sed 's|^|./|' | sort)"
