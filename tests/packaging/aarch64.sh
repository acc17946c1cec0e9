#!/bin/sh
# Under qemu. What it stores must be what x86-64 stores.
. "$(dirname "$0")/common.sh"

mkdir arm intel
tar -xf "$dist"/kernlet-core-*-linux-aarch64.tar.gz -C arm
tar -xf "$dist"/kernlet-core-*-linux-x86_64.tar.gz -C intel
export QEMU_LD_PREFIX="$source/build/tools/linux-aarch64/aarch64-conda-linux-gnu/sysroot"
arm="qemu-aarch64 arm/bin/kernlet"

$arm selftest --quick --device cpu --json > passed.json
grep -o matmul_neon_dot passed.json
QEMU_CPU=cortex-a53 $arm demo  # It lacks the dot product.
same_files_from "intel/bin/kernlet" "$arm"

with_gpu 8.7i $arm doctor | grep -F "tar -xf kernlet-sm87-"
tar -xf "$dist"/kernlet-sm87-*-linux-x86_64.tar.gz -C arm
with_gpu 8.7i $arm doctor | grep -F "another kind of processor"
tar -xf "$dist"/kernlet-sm87-*-linux-aarch64.tar.gz -C arm
with_gpu 8.7i $arm doctor --warm | grep -F "uses sm87"
