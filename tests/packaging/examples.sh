#!/bin/sh
# Usage: examples.sh PACKAGES FAKE_DRIVER PART [RELEASE]. Builds and runs examples against an installed copy. PART is
# cpu, swap, dotnet or cuda. With a RELEASE from tests/data/api, the examples and the headers are that release's.
. "$(dirname "$0")/common.sh"
part=$3 release=${4:-}

unpack() { tar -xf "$dist"/kernlet-"$1"-[0-9]*-linux-"$(uname -m)".tar.gz -C prefix; }
mkdir prefix
unpack core
export PKG_CONFIG_PATH="$work/prefix/lib/pkgconfig"
if [ -n "$release" ]; then
  examples=$source/tests/data/api/$release/examples
  rm -r prefix/include
  cp -r "$source/tests/data/api/$release/include" prefix
fi

# compile EXAMPLE [PACKAGE]
# shellcheck disable=SC2046
compile() { cc -std=c99 "$examples/$1.c" $(pkg-config --cflags --libs "${2:-kernlet}") -o "$1"; }

try_cpu() {
  test -n "$release" || sed -n '/^```c$/,/^```$/p' "$source/README.md" | sed '1d;$d' | cmp - "$examples/layer.c"
  for example in layer pruned deploy; do compile $example; done
  compile embedding kernlet-files
  test "$(KERNLET_DEVICE=cpu ./layer)" = "y[42] = 42, on the CPU"
  if [ -z "$release" ] || [ -f "$examples/plan.c" ]; then
    compile plan
    test "$(KERNLET_DEVICE=cpu ./plan)" = "y[42] = 42, 84, 126"
  fi
  if [ -z "$release" ] || [ -f "$examples/norm.c" ]; then
    unpack llm
    compile norm
    test "$(KERNLET_DEVICE=cpu ./norm)" = "The first row is 2, 14"
  fi
  if [ -z "$release" ] || [ -f "$examples/msm.c" ]; then
    unpack msm
    compile msm
    # arkworks gives this for 38 times the generator.
    test "$(KERNLET_DEVICE=cpu ./msm)" = 82d333a47c24d4958e5b07be4abe85234c5ad1b685719a1f02131a612022ce0c726e58d52a53cf80b4a8afb21667dee1
  fi
  test "$(./pruned)" = "128 vectors, and c[0][3] = 96"
  test "$(echo work | KERNLET_DEVICE=cpu ./deploy)" = "served by cpu"
  model=$source/tests/data/gguf/cases.gguf
  ./embedding "$model" Q8_0.encoded 32 2>&1 | grep -F "out of range"

  cmake -S "$source/tests/packaging/consumer" -B consumer -DCMAKE_PREFIX_PATH="$work/prefix" -DEXAMPLES="$examples" > /dev/null
  cmake --build consumer > /dev/null
  consumer/embedding "$model" Q8_0.encoded 0 | grep -Fx "row 0 of 32 starts with 0"
  test "$(consumer/owners)" = "y[0] = 3"
  consumer/owners nf5 2>&1 | grep -F nf5
}

try_swap() {
  stop_without_plugin sm80
  stop_without_plugin sm89
  for example in layer deploy; do compile $example; done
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
}

try_dotnet() {
  command -v mcs || skip "it needs Mono's compiler, mcs"
  mcs -unsafe -out:layer.exe "$examples/dotnet/Layer.cs"
  test "$(LD_LIBRARY_PATH=prefix/lib mono layer.exe)" = "y[42] = 42, on the CPU"
}

try_cuda() {
  command -v nvcc || skip "it needs nvcc"
  nvcc "$examples/runtime.cu" -Iprefix/include -Lprefix/lib -lkernlet -Xlinker -rpath="$work/prefix/lib" -o runtime
  tar -xf "$dist"/kernlet-[0-9]*-linux-"$(uname -m)".tar.gz -C prefix
  prefix/bin/kernlet doctor --check > /dev/null 2>&1 || skip "runtime.cu was built, and needs a GPU to run"
  test "$(./runtime)" = "y[42] = 42, on the program's stream"
}

"try_$part"
