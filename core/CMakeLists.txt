find_package(Threads REQUIRED)

# A target whose sources are every .cpp file under the folders.
function(kernlet_add_sources target)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "/base/system_[a-z]+\\.cpp$")
  target_sources(${target} PRIVATE ${sources})
endfunction()

# Each family brings its entry points and its conformance cases.
set(families ${PROJECT_SOURCE_DIR}/plugins/families/*)

# The OS layer stands apart, so that the jit plugin can link it alone.
add_library(kernlet_system STATIC base/system_posix.cpp base/system_windows.cpp)
target_link_libraries(kernlet_system PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# fmt and spdlog are compiled in from their headers, by the two files that wrap them. The rest see only declarations.
add_library(kernlet_base STATIC)
kernlet_add_sources(kernlet_base base client driver)
# With a fixed separator fmt does not use std::locale, which is 500 kB where the C++ runtime is linked in.
set_source_files_properties(base/format.cpp base/log.cpp PROPERTIES COMPILE_OPTIONS
                            "-DFMT_HEADER_ONLY;-DSPDLOG_FMT_EXTERNAL;-DFMT_STATIC_THOUSANDS_SEPARATOR=44")
set_source_files_properties(base/c_interface.cpp client/format_info.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # They alone need the core.
target_link_libraries(kernlet_base PUBLIC kernlet_system)

# Objects, so that the tests can reach inside.
add_library(kernlet_objects OBJECT)
kernlet_add_sources(kernlet_objects ../loader cpu runtime api ${families}/api)
target_link_libraries(kernlet_objects PUBLIC kernlet_base)
# The core has a limit on its size, and these spend their time in the driver or in the kernels.
file(GLOB_RECURSE glue ../loader/*.cpp api/*.cpp ${families}/api/*.cpp runtime/*.cpp base/*.cpp client/*.cpp driver/*.cpp)
set(smallest $<IF:$<AND:$<CXX_COMPILER_ID:GNU>,$<VERSION_GREATER_EQUAL:$<CXX_COMPILER_VERSION>,12>>,-Oz,-Os>)
set_property(SOURCE ${glue} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:${smallest}>)
# Optimized together, they share their templates and lose a sixth of their size. MinGW's linker does not do so unasked.
set(uses_lto $<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>,$<BOOL:${UNIX}>>)
set_property(SOURCE ${glue} APPEND PROPERTY COMPILE_OPTIONS $<${uses_lto}:-flto=auto>)
# An archiver without GCC's plugin can index only objects that also hold machine code.
set_property(TARGET kernlet_system kernlet_base APPEND PROPERTY COMPILE_OPTIONS $<${uses_lto}:-ffat-lto-objects>)
# The glue copies many structs, which -Oz does with instructions that are slow to start.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE ${glue} APPEND PROPERTY COMPILE_OPTIONS -mstringop-strategy=libcall)
endif()
file(GLOB cpu_glue cpu/*.cpp)
set_property(SOURCE ${cpu_glue} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
# Loops stay aligned.
target_compile_options(kernlet_objects PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fno-align-functions;-fno-align-jumps>")
# The variants hold the inner loops. Neither flag changes a result, and both let more of those become vector code.
file(GLOB variants cpu/variants/*.cpp)
set_source_files_properties(${variants} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS
                            "$<$<CONFIG:Release>:-O3>;$<$<CONFIG:RelWithDebInfo>:-O1>;-fno-math-errno;-fno-trapping-math")
# Few processors lack AVX2, and they get smaller loops.
set_property(SOURCE cpu/variants/scalar.cpp APPEND PROPERTY COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;-ftree-vectorize>")
# Nothing in them throws, so they need no tables to unwind by.
set_property(SOURCE ${variants} APPEND PROPERTY COMPILE_OPTIONS "$<$<AND:$<CONFIG:Release>,$<BOOL:${UNIX}>>:-fno-exceptions;-fno-asynchronous-unwind-tables>")
file(GLOB_RECURSE cpu_kernels cpu/*/*.cpp)
list(REMOVE_ITEM cpu_kernels ${variants})
set_property(SOURCE ${cpu_kernels} PROPERTY COMPILE_OPTIONS $<$<CONFIG:RelWithDebInfo>:-O1>)
# These only hand out the work, and run beside far longer loops.
set_property(SOURCE cpu/compress/bricks.cpp cpu/compress/compress.cpp cpu/compress/decompress.cpp APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
set_source_files_properties(cpu/quantize/search.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O2;-ftree-vectorize")
set_source_files_properties(cpu/quantize/unpack.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS $<IF:$<CONFIG:Release>,-O3,$<$<CONFIG:RelWithDebInfo>:-O2>>)
if(KERNLET_FUZZ)
  file(GLOB stream_readers ../plugins/families/compress/api/*.cpp cpu/compress/*.cpp cpu/variants/*.cpp)
  set_property(SOURCE ${stream_readers} APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()

add_library(kernlet SHARED)
target_link_libraries(kernlet PRIVATE kernlet_objects)
target_include_directories(kernlet INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(kernlet PROPERTIES SOVERSION 0)
target_link_options(kernlet PRIVATE $<${uses_lto}:-flto-partition=one>)
# dlclose must not unmap the code that the pool's threads sleep in.
target_link_options(kernlet PRIVATE $<$<BOOL:${UNIX}>:LINKER:-z,nodelete>)
# Packed relocations need glibc 2.36, so the portable build does without.
include(CheckLinkerFlag)
check_linker_flag(CXX "LINKER:-z,pack-relative-relocs,--fatal-warnings" KERNLET_PACKS_RELOCATIONS)
if(KERNLET_PACKS_RELOCATIONS AND NOT KERNLET_PORTABLE)
  target_link_options(kernlet PRIVATE LINKER:-z,pack-relative-relocs)
endif()
kernlet_finish_library(kernlet)

# These use the core only through its C API, and leave it to their user to link it. The command takes the readers from
# the static library, which also has the writers.
add_library(kernlet_files_static STATIC)
kernlet_add_sources(kernlet_files_static files)
set_source_files_properties(files/stream_segments.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # It opens a namespace.
target_link_libraries(kernlet_files_static PUBLIC kernlet_base)
target_compile_options(kernlet_files_static PRIVATE $<$<BOOL:${KERNLET_FUZZ}>:-fsanitize=fuzzer-no-link>)

add_library(kernlet_files SHARED $<TARGET_OBJECTS:kernlet_files_static>)
target_link_libraries(kernlet_files PRIVATE kernlet_base PUBLIC kernlet)
set_target_properties(kernlet_files PROPERTIES SOVERSION 0 EXPORT_NAME files INSTALL_RPATH $ORIGIN)
kernlet_finish_library(kernlet_files)

add_library(kernlet_check STATIC)
kernlet_add_sources(kernlet_check check ${families}/check)
target_link_libraries(kernlet_check PUBLIC kernlet_base)
target_include_directories(kernlet_check PUBLIC ../plugins/addons/msm/include)  # The command calls that add-on.
# The build for ASan is not optimized, since most code takes longer to compile than to run. This would crawl.
target_compile_options(kernlet_check PRIVATE $<$<CONFIG:RelWithDebInfo>:-O1>)
if(NOT KERNLET_SANITIZE_CHECKS)
  target_compile_options(kernlet_check PRIVATE -fno-sanitize=all)
endif()

add_executable(kernlet_cli)
kernlet_add_sources(kernlet_cli cli)
target_link_libraries(kernlet_cli PRIVATE kernlet_files_static kernlet_check kernlet)
if(WIN32)  # MinGW's runtime is larger, and the download has a limit. These leave most work to the core.
  # GCC 12 crashes at link time on the constructors that -Os declones.
  set_property(TARGET kernlet_cli kernlet_check kernlet_files_static APPEND PROPERTY COMPILE_OPTIONS
               $<$<CONFIG:Release>:-Os> -fno-declone-ctor-dtor)
  set_property(TARGET kernlet_cli kernlet_check kernlet_files_static kernlet_files PROPERTY INTERPROCEDURAL_OPTIMIZATION ON)
elseif(KERNLET_PORTABLE)  # The download has the same limit here.
  set_property(TARGET kernlet_cli kernlet_check APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
endif()
target_link_options(kernlet_cli PRIVATE $<$<CONFIG:Release>:-s> $<$<BOOL:${WIN32}>:-municode>)
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(kernlet_cli PROPERTIES OUTPUT_NAME kernlet ARCHIVE_OUTPUT_NAME kernlet_cli INSTALL_RPATH "$ORIGIN/${lib_from_bin}")

foreach(target kernlet_base kernlet_objects kernlet_files_static kernlet_check kernlet_cli)
  kernlet_unify(${target})
endforeach()
