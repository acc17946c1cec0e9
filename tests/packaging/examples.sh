#!/bin/sh
# Build and run each example against an installed copy.
. "$(dirname "$0")/common.sh"

sed -n '/^```c$/,/^```$/p' "$source/README.md" | sed '1d;$d' | cmp - "$examples/layer.c"
unpack() { tar -xf "$dist"/kernlet-"$1"-*-linux-"$(uname -m)".tar.gz -C prefix; }
mkdir prefix
unpack core
export PKG_CONFIG_PATH="$work/prefix/lib/pkgconfig"

for example in layer pruned deploy embedding; do
  package=$(test $example = embedding && echo kernlet-files || echo kernlet)
  # shellcheck disable=SC2046
  cc -std=c99 "$examples/$example.c" $(pkg-config --cflags --libs "$package") -o $example
done
test "$(KERNLET_DEVICE=cpu ./layer)" = "y[42] = 42, on the CPU"
test "$(./pruned)" = "128 vectors, and c[0][3] = 96"
model=$source/tests/data/gguf/cases.gguf
./embedding "$model" Q8_0.encoded 32 2>&1 | grep -F "out of range"

cmake -S "$source/tests/packaging/consumer" -B consumer -DCMAKE_PREFIX_PATH="$work/prefix" > /dev/null
cmake --build consumer > /dev/null
consumer/embedding "$model" Q8_0.encoded 0 | grep -Fx "row 0 of 32 starts with 0"
test "$(consumer/owners)" = "y[0] = 3"
consumer/owners nf5 2>&1 | grep -F nf5

if command -v mcs; then
  mcs -unsafe -out:layer.exe "$examples/dotnet/Layer.cs"
  test "$(LD_LIBRARY_PATH=prefix/lib mono layer.exe)" = "y[42] = 42, on the CPU"
fi

stop_without_plugin sm80
stop_without_plugin sm89
with_gpu 8.9 ./layer 2>&1 | grep -F "install the package kernlet-sm89"
unpack sm80
with_gpu 8.9 ./layer | grep -F "on the GPU"

mkfifo requests replies
with_gpu 8.9 ./deploy < requests > replies &
exec 3> requests 4< replies
ask() { echo "$1" >&3 && read -r reply <&4 && test "${reply%%:*}" = "$2"; }
ask work "served by sm80"
ask "swap sm89" "kept the plugin"
unpack sm89
ask swap swapped
ask work "served by sm89"
exec 3>&-
wait $!

if command -v nvcc; then
  nvcc "$examples/runtime.cu" -Iprefix/include -Lprefix/lib -lkernlet -Xlinker -rpath="$work/prefix/lib" -o runtime
  tar -xf "$dist"/kernlet-[0-9]*-linux-"$(uname -m)".tar.gz -C prefix
  prefix/bin/kernlet doctor --check > /dev/null 2>&1 || { echo "without a GPU, runtime.cu is only built"; exit 0; }
  test "$(./runtime)" = "y[42] = 42, on the program's stream"
fi
