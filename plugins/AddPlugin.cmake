# Appends the modules that a recipe and those it includes name.
function(kernlet_recipe_modules recipe result)
  set(modules ${${result}})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${recipe})
  file(STRINGS ${PROJECT_SOURCE_DIR}/${recipe} lines REGEX "^(KL_[A-Z_]*ROWS?\\(|#include)")
  foreach(line IN LISTS lines)
    if(line MATCHES "^KL_[A-Z_]*\\(([a-z0-9_]+),")
      list(APPEND modules ${CMAKE_MATCH_1})
    elseif(line MATCHES "^#include \"(.+)\"")
      kernlet_recipe_modules(${CMAKE_MATCH_1} modules)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES modules)
  set(${result} ${modules} PARENT_SCOPE)
endfunction()

# The target that holds a recipe's table for the host.
function(kernlet_recipe_table folder result)
  string(MAKE_C_IDENTIFIER ${folder} id)
  if(NOT TARGET ${id})
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/recipe.cpp.in ${id}.cpp @ONLY)
    add_library(${id} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${id}.cpp)
    target_link_libraries(${id} PRIVATE kernlet_plugin_host)
  endif()
  set(${result} ${id} PARENT_SCOPE)
endfunction()

# Links kernlet-NAME from the shared host code, OBJECTS, the tables of RECIPES, and a generated file that embeds FILES
# by their names in ROOT. CLASS, of HEADER, turns those into device code.
function(kernlet_link_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "GPUS;MIN_DRIVER;FOLDER;ROOT;CLASS;HEADER" "RECIPES;FILES;OBJECTS")
  set(work ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(tables "")
  foreach(recipe IN LISTS arg_RECIPES)
    kernlet_recipe_table(${recipe} table)
    list(APPEND tables ${table})
  endforeach()
  set(parts kernlet_plugin_host ${arg_OBJECTS} ${tables})
  list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)

  set(generator ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/GeneratePlugin.cmake)
  add_custom_command(
    OUTPUT ${work}/plugin.cpp
    COMMAND ${CMAKE_COMMAND} -Dname=${name} -Dversion=${PROJECT_VERSION} -Dgpus=${arg_GPUS} -Dwork=${work}
            -Dmin_driver=${arg_MIN_DRIVER} -Droot=${arg_ROOT} -Dclass=${arg_CLASS} -Dheader=${arg_HEADER}
            "-Drecipes=${tables}" "-Dfiles=${arg_FILES}" "-Dobjects=${objects}" -P ${generator}
    DEPENDS ${arg_FILES} ${parts} ${objects} ${generator} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.cpp.in
    COMMENT "Embedding the code of kernlet-${name}"
    VERBATIM)

  add_library(kernlet-${name} MODULE ${work}/plugin.cpp)
  target_link_libraries(kernlet-${name} PRIVATE ${parts})
  set_target_properties(kernlet-${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${arg_FOLDER} PREFIX "")
  kernlet_finish_library(kernlet-${name})
endfunction()

# Builds kernlet-NAME from a recipe, for each of whose modules nvcc makes a fatbin.
function(kernlet_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RECIPE;PTX;CUBIN;GPUS;MIN_DRIVER;FOLDER" "")
  set(work ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(modules "")
  kernlet_recipe_modules(${arg_RECIPE}/recipe.def modules)

  set(fatbins "")
  foreach(module IN LISTS modules)
    list(APPEND fatbins ${work}/${module}.fatbin)
    if(KERNLET_IMAGES_FROM)
      configure_file(${KERNLET_IMAGES_FROM}/plugins/${name}/${module}.fatbin ${work}/${module}.fatbin COPYONLY)
      continue()
    endif()
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/module.cu.in ${work}/${module}.cu @ONLY)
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
                      ROOT ${work} FILES ${fatbins} CLASS BuiltCode HEADER plugins/host/code.hpp)
endfunction()

# Builds kernlet-jit, which holds the sources of every recipe.
function(kernlet_add_jit_plugin recipes)
  file(GLOB host_sources CONFIGURE_DEPENDS jit/*.cpp)
  add_library(kernlet_jit_host OBJECT ${host_sources})
  target_link_libraries(kernlet_jit_host PUBLIC kernlet_plugin_host Threads::Threads ${CMAKE_DL_LIBS})
  kernlet_unify(kernlet_jit_host)

  set(patterns core/formats plugins/kernels plugins/families/*/kernels ${recipes})
  list(TRANSFORM patterns REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources INCLUDE REGEX "\\.(cuh|hpp|def)$")
  kernlet_link_plugin(jit GPUS 6.1... MIN_DRIVER 12000 FOLDER ${KERNLET_PLUGIN_FOLDER} RECIPES ${recipes}
                      OBJECTS kernlet_jit_host ROOT ${PROJECT_SOURCE_DIR} FILES ${sources} CLASS JitCode
                      HEADER plugins/jit/jit_code.hpp)
endfunction()
