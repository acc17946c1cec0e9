include(${CMAKE_CURRENT_LIST_DIR}/Modules.cmake)

# The target that holds the host code of the family in `folder`.
function(kernlet_family_host folder result)
  string(MAKE_C_IDENTIFIER ${folder}/host target)
  if(NOT TARGET ${target})
    file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/host/*.cpp)
    add_library(${target} OBJECT ${sources})
    target_link_libraries(${target} PRIVATE kernlet_plugin_host)
    kernlet_unify(${target})
  endif()
  set(${result} ${target} PARENT_SCOPE)
endfunction()

# The target, and the symbol, of the host's table of the rows that a recipe has for a family.
function(kernlet_kernel_table recipe folder result)
  kernlet_rows_file(${recipe} ${folder} rows)
  string(MAKE_C_IDENTIFIER ${rows} table)
  if(NOT TARGET ${table})
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cpp.in ${table}.cpp @ONLY)
    add_library(${table} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${table}.cpp)
    target_link_libraries(${table} PRIVATE kernlet_plugin_host)
  endif()
  set(${result} ${table} PARENT_SCOPE)
endfunction()

# Links kernlet-NAME from the shared host code, OBJECTS, the host code of FAMILIES, their tables for RECIPES, and a
# generated file that embeds the files at PATHS under NAMES. CLASS, of HEADER, turns those into device code.
function(kernlet_link_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "GPUS;MIN_DRIVER;FOLDER;CLASS;HEADER" "FAMILIES;RECIPES;PATHS;NAMES;OBJECTS")
  set(work ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(parts kernlet_plugin_host ${arg_OBJECTS})
  foreach(text declared operations traits tables recipes)
    set(${text} "")
  endforeach()
  foreach(folder IN LISTS arg_FAMILIES)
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
    foreach(folder IN LISTS arg_FAMILIES)
      kernlet_kernel_table(${recipe} ${folder} table)
      list(APPEND parts ${table})
      string(APPEND declared "extern const KernelTable ${table};\n")
      string(APPEND tables "&${table}, ")
    endforeach()
    string(APPEND tables "};\n")
    string(APPEND recipes "    recipe_of<${id}::kernlet::recipe::Arch>(\"${id}\", ${id}_tables),\n")
  endforeach()
  list(REMOVE_DUPLICATES parts)
  list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)

  foreach(known_later build embedded files)
    set(${known_later} @${known_later}@)
  endforeach()
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.cpp.in ${work}/plugin.cpp.in @ONLY)
  set(generator ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/GeneratePlugin.cmake)
  add_custom_command(
    OUTPUT ${work}/plugin.cpp
    COMMAND ${CMAKE_COMMAND} -Dname=${name} -Dtemplate=${work}/plugin.cpp.in -Doutput=${work}/plugin.cpp
            "-Dpaths=${arg_PATHS}" "-Dnames=${arg_NAMES}" "-Dobjects=${objects}" -P ${generator}
    DEPENDS ${arg_PATHS} ${parts} ${objects} ${generator} ${work}/plugin.cpp.in
    COMMENT "Embedding the code of kernlet-${name}"
    VERBATIM)

  add_library(kernlet-${name} MODULE ${work}/plugin.cpp)
  target_link_libraries(kernlet-${name} PRIVATE ${parts})
  set_target_properties(kernlet-${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${arg_FOLDER} PREFIX "")
  kernlet_finish_library(kernlet-${name})
endfunction()

# Builds kernlet-NAME from a recipe, for each of whose modules nvcc makes a fatbin.
function(kernlet_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RECIPE;PTX;CUBIN;GPUS;MIN_DRIVER;FOLDER" "FAMILIES")
  set(work ${CMAKE_CURRENT_BINARY_DIR}/${name})
  kernlet_write_modules(${arg_RECIPE} "${arg_FAMILIES}" ${work} modules)

  set(fatbins "")
  foreach(module IN LISTS modules)
    list(APPEND fatbins ${work}/${module}.fatbin)
    if(KERNLET_IMAGES_FROM)
      configure_file(${KERNLET_IMAGES_FROM}/plugins/${name}/${module}.fatbin ${work}/${module}.fatbin COPYONLY)
      continue()
    endif()
    add_custom_command(
      OUTPUT ${work}/${module}.fatbin
      COMMAND ${KERNLET_NVCC} ${nvcc_flags} -gencode=arch=compute_${arg_PTX},code=sm_${arg_CUBIN} -MD -MF
              ${work}/${module}.d -fatbin ${work}/${module}.cu -o ${work}/${module}.fatbin
      DEPENDS ${work}/${module}.cu
      DEPFILE ${work}/${module}.d
      COMMENT "Compiling module ${module} of kernlet-${name}"
      VERBATIM)
  endforeach()
  kernlet_link_plugin(${name} GPUS ${arg_GPUS} MIN_DRIVER ${arg_MIN_DRIVER} FOLDER ${arg_FOLDER} RECIPES ${arg_RECIPE}
                      FAMILIES ${arg_FAMILIES} PATHS ${fatbins} NAMES ${modules} CLASS BuiltCode
                      HEADER plugins/host/code.hpp)
  # A target of their own lets the modules, which take longest, start before the host code is compiled.
  add_custom_target(kernlet-${name}-modules DEPENDS ${fatbins})
  add_dependencies(kernlet-${name} kernlet-${name}-modules)
endfunction()

# Builds kernlet-jit, which holds the sources of every recipe's modules, and the headers that they include.
function(kernlet_add_jit_plugin recipes families)
  file(GLOB host_sources CONFIGURE_DEPENDS jit/*.cpp)
  add_library(kernlet_jit_host OBJECT ${host_sources})
  target_link_libraries(kernlet_jit_host PUBLIC kernlet_plugin_host kernlet_system)
  kernlet_unify(kernlet_jit_host)

  list(TRANSFORM families APPEND /kernels OUTPUT_VARIABLE patterns)
  list(APPEND patterns core/formats plugins/kernels ${recipes})
  list(TRANSFORM patterns REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*")
  file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  list(FILTER names INCLUDE REGEX "\\.(cuh|hpp)$")
  list(TRANSFORM names PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE paths)
  foreach(recipe IN LISTS recipes)
    kernlet_recipe_name(${recipe} id)
    kernlet_write_modules(${recipe} "${families}" ${CMAKE_CURRENT_BINARY_DIR}/jit/${id} modules)
    foreach(module IN LISTS modules)
      list(APPEND names ${id}/${module}.cu)
      list(APPEND paths ${CMAKE_CURRENT_BINARY_DIR}/jit/${id}/${module}.cu)
    endforeach()
  endforeach()
  kernlet_link_plugin(jit GPUS 6.1... MIN_DRIVER 12000 FOLDER ${KERNLET_PLUGIN_FOLDER} RECIPES ${recipes}
                      FAMILIES ${families} OBJECTS kernlet_jit_host PATHS ${paths} NAMES ${names} CLASS JitCode
                      HEADER plugins/jit/jit_code.hpp)
endfunction()
