# For glibc 2.28 and later.
include(${CMAKE_CURRENT_LIST_DIR}/common.cmake)
set(CMAKE_C_COMPILER ${tools}/linux-x86_64/bin/x86_64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${tools}/linux-x86_64/bin/x86_64-conda-linux-gnu-g++)
