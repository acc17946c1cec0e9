#!/bin/sh
# Loads the core's NuGet libraries by their paths, as .NET does, in either order. It needs no .NET.
. "$(dirname "$0")/common.sh"

unset LD_LIBRARY_PATH
python3 -m zipfile --extract "$dist"/kernlet-core.*.nupkg .
cd runtimes/linux-"$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/')"/native
for order in "libkernlet_files.so libkernlet.so" "libkernlet.so libkernlet_files.so"; do
  # shellcheck disable=SC2086
  python3 - $order <<'PYTHON'
import ctypes, os, sys

loaded = {name: ctypes.CDLL(os.path.abspath(name)) for name in sys.argv[1:]}
assert loaded["libkernlet_files.so"].kl_file_open(b"absent.gguf", None, ctypes.byref(ctypes.c_void_p())) != 0
# With two copies of the core, the message would be in the other.
last_error = loaded["libkernlet.so"].kl_last_error
last_error.restype = ctypes.c_char_p
assert b"absent.gguf" in last_error()
PYTHON
done
