# Builds plugins, for the base families and for add-ons alike.
#
# A family's folder is named from PROJECT_SOURCE_DIR, and a recipe's from KERNLET_SDK_ROOT. In kernlet's own build the
# two are the same. Sources include each other by those names.
include(${CMAKE_CURRENT_LIST_DIR}/HostCode.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Toolkit.cmake)

# Links kernlet-NAME in FOLDER from the object libraries PARTS, and one source that is made from TEMPLATE. The template
# reads the caller's variables. At build time it gets the files at PATHS under NAMES, and a hash of all the code.
function(kernlet_link_module name)
  cmake_parse_arguments(PARSE_ARGV 1 link "" "TEMPLATE;FOLDER" "PARTS;PATHS;NAMES")
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}/${link_TEMPLATE})
  foreach(known_later build embedded files)
    set(${known_later} @${known_later}@)
  endforeach()
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${link_TEMPLATE}.in ${source}.in @ONLY)
  list(TRANSFORM link_PARTS REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  set(generator ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/GeneratePlugin.cmake)
  add_custom_command(
    OUTPUT ${source}
    COMMAND ${CMAKE_COMMAND} -Dname=${name} -Dtemplate=${source}.in -Doutput=${source} "-Dpaths=${link_PATHS}"
            "-Dnames=${link_NAMES}" "-Dobjects=${objects}" -P ${generator}
    DEPENDS ${link_PATHS} ${link_PARTS} ${objects} ${generator} ${source}.in
    COMMENT "Writing the record and embedded code of kernlet-${name}"
    VERBATIM)

  add_library(kernlet-${name} MODULE ${source})
  kernlet_use_sdk(kernlet-${name})
  target_link_libraries(kernlet-${name} PRIVATE ${link_PARTS})
  target_link_options(kernlet-${name} PRIVATE LINKER:--gc-sections LINKER:--as-needed)
  set_target_properties(kernlet-${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${link_FOLDER} PREFIX "")
  kernlet_finish_library(kernlet-${name})
endfunction()

# Links a plugin from the generic host code, PARTS, the families' host code, and their tables for RECIPES. CLASS, of
# HEADER, turns the embedded files into device code. `provides`, `version` and `families` are the caller's.
function(kernlet_link_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "GPUS;MIN_DRIVER;FOLDER;CLASS;HEADER" "RECIPES;PATHS;NAMES;PARTS")
  set(parts kernlet_plugin_host ${arg_PARTS})
  foreach(text declared operations traits tables recipes)
    set(${text} "")
  endforeach()
  foreach(folder IN LISTS families)
    kernlet_family_host(${folder} host)
    list(APPEND parts ${host})
    cmake_path(GET folder FILENAME family)
    string(APPEND declared "Operations ${family}_operations();\n")
    string(APPEND operations "${family}_operations, ")
  endforeach()
  foreach(recipe IN LISTS arg_RECIPES)
    kernlet_recipe_name(${recipe} id)
    string(APPEND traits "namespace ${id} {\n#include \"${recipe}/traits.hpp\"\n}\n")
    string(APPEND tables "constexpr const KernelTable* ${id}_tables[] = {")
    foreach(folder IN LISTS families)
      kernlet_kernel_table(${recipe} ${folder} table)
      list(APPEND parts ${table})
      string(APPEND declared "extern const KernelTable ${table};\n")
      string(APPEND tables "&${table}, ")
    endforeach()
    string(APPEND tables "};\n")
    string(APPEND recipes "    recipe_of<${id}::kernlet::recipe::Arch>(\"${id}\", ${id}_tables),\n")
  endforeach()
  list(REMOVE_DUPLICATES parts)
  kernlet_link_module(${name} TEMPLATE plugin.cpp FOLDER ${arg_FOLDER} PARTS ${parts} PATHS ${arg_PATHS} NAMES ${arg_NAMES})
endfunction()

# A plugin that holds a fatbin for each module. A twin has the architecture's code, compiled on for an H100.
function(kernlet_add_built_plugin name architecture is_twin)
  kernlet_read_architecture(${architecture})
  set(cubin ${arch})
  set(folder ${KERNLET_PLUGIN_FOLDER})
  if(is_twin)
    set(cubin 90)
    if(arch GREATER cubin)  # Its recipe uses nothing that is newer.
      set(arch ${cubin})
      set(driver 12000)
    endif()
    set(gpus 9.0)
    set(folder lib/twins)
  endif()
  kernlet_nvcc_options(nvcc_flags min_driver)
  # For .ci/run, which runs no kernel. It is not cached, so the next configuration builds the real plugin again.
  kernlet_nvcc_version(nvcc_version)
  if("$ENV{KERNLET_HARDLY_OPTIMIZED}" MATCHES "${architecture}( |$)" AND nvcc_version VERSION_GREATER_EQUAL 13.0)
    list(APPEND nvcc_flags --Ofast-compile=mid)
  endif()
  if(min_driver LESS driver)
    set(min_driver ${driver})
  endif()

  set(work ${CMAKE_CURRENT_BINARY_DIR}/${name})
  kernlet_write_modules(${recipe} "${families}" ${work} modules)
  list(TRANSFORM modules REPLACE ".+" "${work}/\\0.fatbin.xz" OUTPUT_VARIABLE fatbins)
  foreach(module IN LISTS modules)
    if(KERNLET_IMAGES_FROM)
      file(RELATIVE_PATH place ${CMAKE_BINARY_DIR} ${work}/${module}.fatbin.xz)
      configure_file(${KERNLET_IMAGES_FROM}/${place} ${work}/${module}.fatbin.xz COPYONLY)
      continue()
    endif()
    add_custom_command(
      OUTPUT ${work}/${module}.fatbin
      COMMAND ${KERNLET_NVCC} ${nvcc_flags} -I${KERNLET_SDK_ROOT} -I${PROJECT_SOURCE_DIR}
              -gencode=arch=compute_${arch},code=sm_${cubin} -MD -MF ${work}/${module}.d
              -fatbin ${work}/${module}.cu -o ${work}/${module}.fatbin
      DEPENDS ${work}/${module}.cu
      DEPFILE ${work}/${module}.d
      COMMENT "Compiling module ${module} of kernlet-${name}"
      VERBATIM)
    add_custom_command(
      OUTPUT ${work}/${module}.fatbin.xz
      COMMAND ${CMAKE_COMMAND} -Dpath=${module}.fatbin -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CompressModule.cmake
      WORKING_DIRECTORY ${work}
      DEPENDS ${work}/${module}.fatbin
      COMMENT "Compressing module ${module} of kernlet-${name}"
      VERBATIM)
  endforeach()
  kernlet_link_plugin(${name} GPUS ${gpus} MIN_DRIVER ${min_driver} FOLDER ${folder} RECIPES ${recipe} PATHS ${fatbins}
                      NAMES ${modules} CLASS BuiltCode HEADER plugins/host/code.hpp)
  # In a target of their own, the modules do not wait for the host code.
  add_custom_target(kernlet-${name}-modules DEPENDS ${fatbins})
  add_dependencies(kernlet-${name} kernlet-${name}-modules)
endfunction()

# Appends the device headers in some folders of `root`, and their subfolders, to the caller's `names` and `paths`.
function(kernlet_append_headers root)
  list(TRANSFORM ARGN REPLACE ".+" "${root}/\\0/*")
  file(GLOB_RECURSE found CONFIGURE_DEPENDS RELATIVE ${root} ${ARGN})
  list(FILTER found INCLUDE REGEX "\\.(cuh|hpp)$")
  set(names ${names} ${found} PARENT_SCOPE)
  list(TRANSFORM found PREPEND ${root}/)
  set(paths ${paths} ${found} PARENT_SCOPE)
endfunction()

# A plugin that holds the sources of every recipe's modules, and the headers that they may include.
function(kernlet_add_jit_plugin name)
  kernlet_jit_host()
  kernlet_recipes(recipes)
  set(names "")
  set(paths "")
  kernlet_append_headers(${KERNLET_SDK_ROOT} core/formats plugins/kernels)
  foreach(recipe IN LISTS recipes)
    file(GLOB shared CONFIGURE_DEPENDS RELATIVE ${KERNLET_SDK_ROOT} ${KERNLET_SDK_ROOT}/${recipe}/*.hpp
         ${KERNLET_SDK_ROOT}/${recipe}/*.cuh ${KERNLET_SDK_ROOT}/${recipe}/ptx/*.cuh)
    foreach(header IN LISTS shared)
      list(APPEND names ${header})
      list(APPEND paths ${KERNLET_SDK_ROOT}/${header})
    endforeach()
    kernlet_recipe_name(${recipe} id)
    set(work ${CMAKE_CURRENT_BINARY_DIR}/${name}/${id})
    kernlet_write_modules(${recipe} "${families}" ${work} modules)
    foreach(module IN LISTS modules)
      list(APPEND names ${id}/${module}.cu)
      list(APPEND paths ${work}/${module}.cu)
    endforeach()
  endforeach()
  foreach(folder IN LISTS families)
    cmake_path(GET folder FILENAME family)
    list(TRANSFORM recipes APPEND /${family} OUTPUT_VARIABLE of_one_recipe)
    kernlet_append_headers(${PROJECT_SOURCE_DIR} ${folder}/kernels ${of_one_recipe})
  endforeach()
  kernlet_link_plugin(${name} GPUS 6.1... MIN_DRIVER 12000 FOLDER ${KERNLET_PLUGIN_FOLDER} RECIPES ${recipes}
                      PARTS kernlet_jit_host PATHS ${paths} NAMES ${names} CLASS JitCode HEADER plugins/jit/jit_code.hpp)
endfunction()

# Builds the FAMILIES as each of the PLUGINS and TWINS. `provides` is "base" or an add-on's name, which then begins the
# name of each plugin and of its component. Twins are not installed.
function(kernlet_add_plugins provides)
  cmake_parse_arguments(PARSE_ARGV 1 set "" "VERSION" "FAMILIES;PLUGINS;TWINS")
  if(NOT set_PLUGINS AND NOT set_TWINS)
    return()
  endif()
  set(version ${set_VERSION})
  set(families ${set_FAMILIES})
  string(REGEX REPLACE "^base-$" "" prefix ${provides}-)
  # Under a sanitizer, unpacking the modules would take most of the tests' time.
  set_source_files_properties(${KERNLET_SDK_ROOT}/plugins/host/xz.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
  kernlet_host_objects(kernlet_plugin_host ${KERNLET_SDK_ROOT}/plugins/host)  # It serves any family.
  foreach(architecture IN LISTS set_PLUGINS)
    set(name ${prefix}${architecture})
    if(architecture STREQUAL "jit")
      kernlet_add_jit_plugin(${name})
    else()
      kernlet_add_built_plugin(${name} ${architecture} OFF)
    endif()
    install(TARGETS kernlet-${name} LIBRARY DESTINATION ${KERNLET_CORE_DESTINATION}/kernlet COMPONENT ${name})
  endforeach()
  foreach(architecture IN LISTS set_TWINS)
    kernlet_add_built_plugin(${prefix}${architecture}-twin ${architecture} ON)
  endforeach()
endfunction()
