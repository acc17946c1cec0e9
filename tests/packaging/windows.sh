#!/bin/sh
# Under Wine, in a folder whose name is not ASCII, with the fake driver as nvcuda.dll.
. "$(dirname "$0")/common.sh"

export WINEPREFIX="$work/wine" WINEDEBUG=-all LC_ALL=C.UTF-8
trap 'wineserver --kill; rm -rf "$work"' EXIT
unpack() { python3 -m zipfile --extract "$dist"/kernlet-"$1"-*-windows-x86_64.zip "ядро"; }
for plugin in "$dist"/kernlet_sm*-win_amd64.whl; do  # Wheels are the larger download.
  test "$(cat "$dist"/kernlet-*-win_amd64.whl "$dist"/kernlet_core-*-win_amd64.whl "$plugin" | wc -c)" -le 5000000
done
unpack core
mkdir linux
tar -xf "$dist"/kernlet-core-*-linux-x86_64.tar.gz -C linux
kernlet="wine ядро/bin/kernlet.exe"

$kernlet doctor | grep -F "no NVIDIA driver was found"
$kernlet demo
$kernlet selftest --quick
same_files_from linux/bin/kernlet "$kernlet"

# A folder is written, and replaced only by force. Patterns pick its tensors.
mkdir модель
cp "$source/tests/data/bitsandbytes/tiny_llama_bf16/"* модель
for command in linux/bin/kernlet "$kernlet"; do
  output="выход ${command%%[/ ]*}"
  $command quantize модель "$output" --format int8
  $command quantize модель "$output" --format nf4 2>&1 | grep -F "it exists already"
  $command quantize модель "$output" --format nf4 --force --exclude '*.[0-3].*.[!kov]_pro?.*'
done
diff -r выход*

# Microsoft's ABI and the import library, without its C runtime.
cat > msvc.c << 'END'
#include <kernlet/kernlet.h>
int start(void) {
  kl_context* context = 0;
  return kl_context_create(0, &context) != KL_OK ? 1 : 40 + kl_context_destroy(context) + kl_context_warm(0);
}
END
clang-22 --target=x86_64-pc-windows-msvc -ffreestanding -Iядро/include -c msvc.c -o msvc.obj
lld-link-22 /entry:start /subsystem:console /nodefaultlib /opt:ref /out:ядро/bin/msvc.exe msvc.obj ядро/lib/kernlet.lib
wine ядро/bin/msvc.exe || code=$?
test "$code" = 41

cp "$fake_driver/nvcuda.dll" wine/drive_c/windows/system32
advised_command $kernlet | grep "^tar -xf kernlet-sm90-.*windows-x86_64.zip -C .*ядро"
unpack sm90
with_gpu 9.0 $kernlet doctor --warm | grep -F "uses sm90"
truncate --size=-1000 ядро/bin/kernlet/kernlet-sm90.dll
with_gpu 9.0 $kernlet doctor | grep -F "cut short"
unpack jit
with_gpu 9.0 $kernlet doctor --warm | grep -F "it needs NVRTC"
rm ядро/bin/kernlet/*

# A plugin that is loaded makes way for another of the same name.
x86_64-w64-mingw32-gcc-posix "$examples/deploy.c" -Iядро/include ядро/lib/kernlet.lib -o ядро/bin/deploy.exe
unpack sm80
mkfifo requests replies
with_gpu 8.9 wine ядро/bin/deploy.exe < requests > replies &
exec 3> requests 4< replies
ask() { echo "$1" >&3 && read -r reply <&4 && test "$(echo "$reply" | tr -d '\r')" = "$2"; }
ask work "served by sm80"
unpack sm89
mv ядро/bin/kernlet/kernlet-sm80.dll ядро/bin/kernlet/old
mv ядро/bin/kernlet/kernlet-sm89.dll ядро/bin/kernlet/kernlet-sm80.dll
ask swap swapped
ask work "served by sm89"
exec 3>&-
wait $!
