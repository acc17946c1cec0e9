# The architectures, and what this machine's CUDA toolkit can build for them.
include(${CMAKE_CURRENT_LIST_DIR}/LocalGpus.cmake)

# Sets `recipe`, nvcc's `arch`, the `gpus` that the plugin runs on (see KL_PLUGIN_RECORD_SECTION), and `driver`, the
# first CUDA version whose drivers know those.
macro(kernlet_read_architecture name)
  set(plugin_sm61 plugins/cuda_cores 61 6.1 12000)
  set(plugin_sm70 plugins/cuda_cores 70 7.0 12000)
  set(plugin_sm75 plugin-sm75 75 7.5 12000)
  set(plugin_sm80 plugin-sm80 80 8.0+ 12000)
  set(plugin_sm87 plugin-sm80 87 8.7 12000)
  set(plugin_sm89 plugin-sm89 89 8.9 12000)
  set(plugin_sm90 plugin-sm90 90a 9.0 12000)
  set(plugin_sm100 plugins/blackwell 100 10.0+ 12080)
  set(plugin_sm120 plugins/blackwell 120 12.0+ 12080)
  list(POP_FRONT plugin_${name} recipe arch gpus driver)
endmacro()

# Every recipe, as the jit plugin holds them.
function(kernlet_recipes result)
  set(${result} plugins/cuda_cores plugin-sm75 plugin-sm80 plugin-sm89 plugin-sm90 plugins/blackwell PARENT_SCOPE)
endfunction()

# 0 if KERNLET_NVCC gives none.
function(kernlet_nvcc_version result)
  set(${result} 0 PARENT_SCOPE)
  if(KERNLET_NVCC)
    execute_process(COMMAND ${KERNLET_NVCC} --version OUTPUT_VARIABLE banner)
    if(banner MATCHES "release ([0-9]+\\.[0-9]+)")
      set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Turns a request, written as KERNLET_PLUGINS is, into a list of plugins, and finds nvcc. If there is no toolkit that
# can build them, the list is empty and `obstacle` says why.
function(kernlet_choose_plugins request result obstacle)
  set(all_plugins sm61 sm70 sm75 sm80 sm87 sm89 sm90 sm100 sm120 jit)
  set(oldest_nvcc 12.4)  # As kOldestVersion in jit/compiler.cpp.
  set(${result} "" PARENT_SCOPE)
  set(${obstacle} "" PARENT_SCOPE)
  string(REGEX MATCHALL "[^ ,;]+" plugins "${request}")
  if(NOT plugins)
    return()
  endif()

  set(named_nvcc ${KERNLET_NVCC})
  find_program(KERNLET_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  kernlet_nvcc_version(version)
  if(version VERSION_LESS oldest_nvcc)
    set(found "no nvcc was found")
    if(version VERSION_GREATER 0)
      set(found "${KERNLET_NVCC} is of CUDA ${version}")
    elseif(KERNLET_NVCC)
      set(found "${KERNLET_NVCC} gives no version")
    endif()
    set(${obstacle} "they need CUDA ${oldest_nvcc} or later, and ${found}. Install such a toolkit, or name its nvcc in KERNLET_NVCC."
        PARENT_SCOPE)
    if(NOT named_nvcc)
      unset(KERNLET_NVCC CACHE)  # The next run searches again, and finds a toolkit that was installed meanwhile.
    endif()
    return()
  endif()

  list(TRANSFORM plugins REPLACE "^sm86$" sm80)
  if(plugins STREQUAL "auto")
    set(plugins sm75 sm80 sm89 sm90 jit)
  elseif(plugins STREQUAL "all")
    set(plugins ${all_plugins})
  elseif(plugins STREQUAL "native")
    kernlet_plugins_for_local_gpus("${all_plugins}" plugins)
  endif()
  list(REMOVE_DUPLICATES plugins)

  execute_process(COMMAND ${KERNLET_NVCC} --list-gpu-code OUTPUT_VARIABLE nvcc_targets)
  foreach(name IN LISTS plugins)
    string(REPLACE sm sm_ target ${name})
    if(NOT name IN_LIST all_plugins)
      message(FATAL_ERROR "There is no plugin named ${name}; expected auto, native, all, or some of ${all_plugins}")
    elseif(NOT name STREQUAL "jit" AND NOT nvcc_targets MATCHES "${target}\n")
      message(FATAL_ERROR "nvcc ${version} cannot build ${name}. CUDA 12.8 and 12.9 build every plugin.")
    endif()
  endforeach()
  set(${result} "${plugins}" PARENT_SCOPE)
endfunction()

# Those of the plugins that KERNLET_TWINS builds again for sm_90.
function(kernlet_usual_twins plugins result)
  list(FILTER plugins INCLUDE REGEX "^sm(61|75|80|89|120)$")
  if(NOT KERNLET_TWINS)
    set(plugins "")
  endif()
  set(${result} "${plugins}" PARENT_SCOPE)
endfunction()

# nvcc's options, and the oldest CUDA version whose drivers load what it then makes.
function(kernlet_nvcc_options flags_result driver_result)
  kernlet_nvcc_version(version)
  set(flags -std=c++20 -O3 -Wno-deprecated-gpu-targets --no-compress)
  if(KERNLET_NVCC_HOST)
    list(APPEND flags -ccbin=${KERNLET_NVCC_HOST})
  endif()
  if(KERNLET_WERROR)
    list(APPEND flags --Werror=all-warnings)
  endif()
  string(REGEX REPLACE "\\..*" 000 driver ${version})
  set(${flags_result} ${flags} PARENT_SCOPE)
  set(${driver_result} ${driver} PARENT_SCOPE)
endfunction()
