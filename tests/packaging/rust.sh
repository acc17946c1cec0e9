#!/bin/sh
# Builds the Rust crate against the msm add-on's packages, and runs its tests and its example.
. "$(dirname "$0")/common.sh"
command -v cargo || skip "it needs cargo"

unpack() { tar -xf "$dist"/kernlet-"$1"-[0-9]*-linux-"$(uname -m)".tar.gz -C prefix; }
mkdir prefix
unpack core
prefix/bin/kernlet bench msm --device cpu 2>&1 | grep -F "kernlet-msm"
unpack msm
cp -r "$source/packaging/rust" crate
grep -Fx "version = \"$(prefix/bin/kernlet --version | cut -d ' ' -f 2)\"" crate/Cargo.toml
export KERNLET_PREFIX="$work/prefix" RUSTFLAGS="-D warnings -C link-arg=-Wl,-rpath,$work/prefix/lib"
(cd crate && cargo test --offline --quiet && cargo build --offline --quiet --example batch)
batch=crate/target/debug/examples/batch
$batch > sums
test "$(sort -u sums | wc -l)" = 4
KERNLET_MEMORY_LIMIT=256KiB $batch | cmp - sums

# 128 sums of 65536 terms, cut to a limit that one variable sets.
stop_without_plugin sm75
unpack sm75
with_gpu 7.5 $batch 2>&1 | grep -F "kernlet-msm-sm75"
unpack msm-sm75
test "$(with_gpu 7.5 env KERNLET_MEMORY_LIMIT=64MiB $batch 128 65536 | wc -l)" = 128
