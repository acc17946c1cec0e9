cmake_minimum_required(VERSION 3.22)

# The version stands once, in the public header.
file(STRINGS core/include/kernlet/status.h version_lines REGEX "^#define KL_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version_lines}")
list(JOIN version . version)
project(kernlet VERSION ${version} LANGUAGES C CXX
        DESCRIPTION "Quantization, quantized matrix products and error-bounded compression, on the CPU or through one small GPU plugin")

set(KERNLET_PLUGINS auto CACHE STRING "Plugins to build, such as sm80;sm90. auto: all if nvcc is found. Empty: none")
option(KERNLET_TWINS "Also build the older plugins for sm_90, to test them on an H100" OFF)
option(KERNLET_COMPRESS "Compress device code for size, which needs driver 550" ON)
option(KERNLET_TESTS "Build the tests" OFF)
option(KERNLET_FUZZ "With the tests, build the libFuzzer targets, which needs Clang" OFF)
option(KERNLET_WERROR "Treat warnings as errors" OFF)
option(KERNLET_UNIFIED "Compile the sources of a folder as one file, which shortens a full build" ON)
set(KERNLET_IMAGES_FROM "" CACHE PATH "Take the device images from this finished build, and do not run nvcc")
set(KERNLET_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# -O3 makes the libraries a fifth larger, and helps only the CPU's kernels, which ask for it.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree is laid out as an install is, so the core finds its plugins in both.
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Libraries, relative to the prefix")
include(GNUInstallDirs)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

find_program(KERNLET_CCACHE ccache)
if(KERNLET_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${KERNLET_CCACHE})
endif()

# Encoders must give the same bytes everywhere, so no multiply and add may be fused behind their back.
add_compile_options(-ffp-contract=off -ffunction-sections -fdata-sections -Wall -Wextra -Wpedantic
                    $<$<BOOL:${KERNLET_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # It fires wrongly inside std::string.
endif()
add_link_options(LINKER:--gc-sections LINKER:--as-needed)
if(KERNLET_SANITIZE)
  add_compile_options(-fsanitize=${KERNLET_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # The driver's functions are called through types of our own, which match only in their layout.
  add_compile_options($<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
  add_link_options(-fsanitize=${KERNLET_SANITIZE})
endif()
include_directories(${PROJECT_SOURCE_DIR} core/include)

# Makes a shared library export only the C API's names: the standard library's templates ignore hidden visibility.
function(kernlet_finish_library target)
  set(exports ${PROJECT_SOURCE_DIR}/packaging/exports.map)
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} $<$<CONFIG:Release>:-s>)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${exports})
endfunction()

include(packaging/Unify.cmake)
add_subdirectory(core)
add_subdirectory(plugins)
add_subdirectory(packaging)
if(KERNLET_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
