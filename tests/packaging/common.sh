# Each script here takes the folder of packages and the fake driver's, and works as a new user would, in an empty folder.
set -eux
source=$(realpath "$(dirname "$0")/../..")
dist=$(realpath "$1")
fake_driver=$(realpath "$2")
examples=$source/docs/examples
unset KERNLET_DEVICE KERNLET_PLUGIN KERNLET_PLUGIN_PATH
work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
cd "$work"

# Runs a command on a machine with this GPU. The fake driver runs no kernel, so only the choice of device is checked.
with_gpu() {
  gpu=$1
  shift
  LD_LIBRARY_PATH=$fake_driver FAKE_CUDA=gpus=$gpu KERNLET_CACHE_PATH=$work/cache "$@"
}

# The command that doctor, run by the arguments, gives for an H100.
advised_command() { with_gpu 9.0 "$@" doctor | sed -n 's/^  to install it: //p'; }

# CTest reports this status as skipped.
skip() { echo "$1"; exit 77; }
stop_without_plugin() { ls "$dist"/kernlet-"$1"-* || skip "the rest needs the $1 plugin"; }

# Two commands must write the same files from the same inputs, under names that are not ASCII.
same_files_from() {
  for command in "$1" "$2"; do
    folder="résultat 結果 $(echo "$command" | cksum | cut -d ' ' -f 1)"
    mkdir "$folder"
    $command dequantize "$source/tests/data/gguf/cases.gguf" "$folder/重み.npy" --tensor Q8_0.encoded
    for format in nf4 q4_k fp8_e4m3; do $command quantize "$folder/重み.npy" "$folder/$format.safetensors" --format $format; done
    $command compress "$folder/重み.npy" "$folder/é.klz" --rel 1e-3
    $command decompress - - < "$folder/é.klz" | cat > "$folder/raw"
    $command compress - "$folder/é.klz" --dtype f32 --abs 0 --force < "$folder/raw"
    $command compress "$folder/重み.npy" "$folder/é.klz" --abs 1 2>&1 | grep -F "é.klz: it exists already"
  done
  diff -r résultat*
}
