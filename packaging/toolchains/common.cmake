# A release needs no C++ runtime, and CUDA 12.9 serves the drivers of both 12 and 13. install.sh fetches the tools.
cmake_path(SET tools NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../../build/tools)
set(KERNLET_NVCC ${tools}/linux-x86_64/bin/nvcc CACHE FILEPATH "")
set(KERNLET_NVCC_HOST ${tools}/linux-x86_64/bin/x86_64-conda-linux-gnu-g++ CACHE FILEPATH "")
set(KERNLET_PORTABLE ON CACHE BOOL "")
