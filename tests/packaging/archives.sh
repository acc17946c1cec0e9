#!/bin/sh
# Usage: archives.sh SOURCE BUILD FAKE_DRIVER_FOLDER
# As a user would: unpack the core, move it, build the README's example against it, then add a plugin.
set -eux
source=$1 build=$2 fake_driver=$3
unset KERNLET_DEVICE KERNLET_PLUGIN KERNLET_PLUGIN_PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

sed -n '/^```c$/,/^```$/p' "$source/README.md" | sed '1d;$d' > layer.c
cmp layer.c "$source/docs/examples/layer.c"

cpack --config "$build/CPackConfig.cmake" -B dist > /dev/null
mkdir first
tar -xf dist/kernlet-core-*.tar.gz -C first
mv first moved
test ! -e moved/lib/kernlet
moved/bin/kernlet doctor | grep -F "Plugins in $(realpath moved)/lib/kernlet: none"

# shellcheck disable=SC2046
cc -std=c99 layer.c $(PKG_CONFIG_PATH="$work/moved/lib/pkgconfig" pkg-config --cflags --libs kernlet) -o layer
test "$(./layer)" = "y[42] = 42, on the CPU"

cmake -S "$source/tests/packaging/consumer" -B consumer -DCMAKE_PREFIX_PATH="$work/moved" > /dev/null
cmake --build consumer > /dev/null
test "$(consumer/layer)" = "y[42] = 42, on the CPU"

model=$source/tests/data/gguf/cases.gguf
consumer/embedding "$model" Q8_0.encoded 0 | grep -Fx "row 0 of 32 starts with 0"
# shellcheck disable=SC2046
cc -std=c99 "$source/docs/examples/embedding.c" -o embedding \
  $(PKG_CONFIG_PATH="$work/moved/lib/pkgconfig" pkg-config --cflags --libs kernlet-files)
./embedding "$model" Q8_0.encoded 32 2>&1 | grep -F "out of range"

# shellcheck disable=SC2046
cc -std=c99 "$source/docs/examples/pruned.c" $(PKG_CONFIG_PATH="$work/moved/lib/pkgconfig" pkg-config --cflags --libs kernlet) -o pruned
test "$(./pruned)" = "128 vectors, and c[0][3] = 96"

# The fake driver runs no kernel, so with it only the choice of device is checked.
export LD_LIBRARY_PATH="$fake_driver"
for plugin in 75:7.5 80:8.0 89:8.9 90:9.0; do
  name=kernlet-sm${plugin%:*}
  export FAKE_CUDA="gpus=${plugin#*:}"
  ./layer 2> warning | grep -F "on the CPU"
  grep -F "install the package $name" warning
  test -e "$build/lib/kernlet/$name.so" || continue
  test "$(tar -tf dist/"$name"-*.tar.gz | grep -v '/$')" = "lib/kernlet/$name.so"
  tar -xf dist/"$name"-*.tar.gz -C moved
  ./layer | grep -F "on the GPU"
  rm "moved/lib/kernlet/$name.so"
done
