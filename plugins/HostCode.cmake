# The targets that hold a plugin's host code. Each is made when the first plugin asks for it, and then serves them all.
include(${CMAKE_CURRENT_LIST_DIR}/Modules.cmake)

# Gives a target the headers and options of kernlet's own build, also in another project.
function(kernlet_use_sdk target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden
                        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON CXX_SCAN_FOR_MODULES OFF)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${KERNLET_SDK_ROOT} ${KERNLET_SDK_INCLUDE} ${PROJECT_SOURCE_DIR})
  # With unique symbols, two plugins in one process would share the statics of inline functions.
  target_compile_options(${target} PRIVATE -ffp-contract=off -ffunction-sections -fdata-sections
                         $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>)
endfunction()

# An object library of the sources in `folder`, unless it exists.
function(kernlet_host_objects target folder)
  if(NOT TARGET ${target})
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    add_library(${target} OBJECT ${sources})
    kernlet_use_sdk(${target})
    target_link_libraries(${target} PUBLIC ${ARGN})
    kernlet_unify(${target})
  endif()
endfunction()

# kernlet_jit_host: what finds NVRTC, compiles with it and keeps the results.
function(kernlet_jit_host)
  if(NOT TARGET kernlet_system)  # In kernlet's own build, the core has made it.
    find_package(Threads REQUIRED)
    file(GLOB sources ${KERNLET_SDK_ROOT}/core/base/system_*.cpp)
    add_library(kernlet_system STATIC ${sources})
    kernlet_use_sdk(kernlet_system)
    target_link_libraries(kernlet_system PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
  endif()
  kernlet_host_objects(kernlet_jit_host ${KERNLET_SDK_ROOT}/plugins/jit kernlet_plugin_host kernlet_system)
endfunction()

# The target that holds the host code of the family in `folder`.
function(kernlet_family_host folder result)
  string(MAKE_C_IDENTIFIER ${folder}/host target)
  kernlet_host_objects(${target} ${PROJECT_SOURCE_DIR}/${folder}/host kernlet_plugin_host)
  set(${result} ${target} PARENT_SCOPE)
endfunction()

# The target, and the symbol, of the host's table of the rows that a recipe has for a family.
function(kernlet_kernel_table recipe folder result)
  kernlet_rows_file(${recipe} ${folder} rows)
  string(MAKE_C_IDENTIFIER ${rows} table)
  if(NOT TARGET ${table})
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cpp.in ${table}.cpp @ONLY)
    add_library(${table} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${table}.cpp)
    kernlet_use_sdk(${table})
    target_link_libraries(${table} PRIVATE kernlet_plugin_host)
  endif()
  set(${result} ${table} PARENT_SCOPE)
endfunction()
