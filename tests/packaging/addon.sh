#!/bin/sh
# Usage: addon.sh DIST FAKE_DRIVER cpu|gpu CMAKE. Builds the example add-on outside the tree, against an installed kernlet.
. "$(dirname "$0")/common.sh"

part=$3
cmake=$4
unpack() { tar -xf "$dist"/kernlet-"$1"-*-linux-"$(uname -m)".tar.gz -C prefix; }
configure() { "$cmake" -S example -B build -DCMAKE_PREFIX_PATH="$work/prefix" "$@" > log 2>&1; }
said() { tr -s ' \n' ' ' < log | grep -F "$1"; }
build_and_install() { "$cmake" --build build > log && "$cmake" --install build --prefix prefix > log; }
kernlet=prefix/bin/kernlet
mkdir prefix
cp -r "$source/tests/addon" example
unpack core

if [ "$part" = cpu ]; then
  if configure; then exit 1; fi
  said "needs kernlet's SDK"
  unpack sdk
  configure -DKERNLET_NVCC=/nowhere/nvcc
  said "the GPU plugins of example are left out"
  build_and_install
  test "$(ls prefix/lib/kernlet)" = kernlet-example.so
  $kernlet doctor | grep -F "Add-on example 1.0.0"
  $kernlet selftest example --device cpu | grep -F "Add-ons among them: example."
  exit
fi

stop_without_plugin sm90
stop_without_plugin jit
for name in sdk sm90 jit; do unpack $name; done
configure -DKERNLET_PLUGINS="sm90;jit"
if said "are left out"; then skip "it needs nvcc"; fi
build_and_install
for plugin in sm90 jit; do
  test "$(nm -D --defined-only prefix/lib/kernlet/kernlet-example-$plugin.so | cut -d ' ' -f 3)" = kl_plugin_entry
  export KERNLET_PLUGIN=$plugin
  with_gpu 9.0 $kernlet doctor | grep -A1 -F "kernlet-example-$plugin.so" | grep -F "chosen for GPU 0"
  # The fake driver runs no kernel, so each case must get as far as a wrong result, and fail only there.
  if with_gpu 9.0 $kernlet selftest example --device cuda --quick > log 2>&1; then exit 1; fi
  if said "it needs NVRTC"; then skip "the rest needs NVRTC"; fi
  grep -F "Checked 3 kernels" log
  if grep '^FAILED' log | grep -Ev 'element [0-9]+ of y is|the report has status 0'; then exit 1; fi
done
ls cache/*/rms_norm_each_f32_w8
