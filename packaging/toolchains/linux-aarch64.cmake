# For glibc 2.28 and later.
include(${CMAKE_CURRENT_LIST_DIR}/common.cmake)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER ${tools}/linux-aarch64/bin/aarch64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${tools}/linux-aarch64/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${tools}/linux-aarch64/aarch64-conda-linux-gnu/sysroot)
