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

# Builds kernlet-NAME.so from a recipe: nvcc makes one fatbin for each module, and a generated file embeds them.
function(kernlet_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RECIPE;PTX;CUBIN;GPUS;FOLDER" "")
  set(work ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(modules "")
  kernlet_recipe_modules(${arg_RECIPE}/recipe.def modules)

  set(fatbins "")
  foreach(module IN LISTS modules)
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/module.cu.in ${work}/${module}.cu @ONLY)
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

  set(generator ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/GeneratePlugin.cmake)
  add_custom_command(
    OUTPUT ${work}/plugin.cpp
    COMMAND ${CMAKE_COMMAND} -Dname=${name} -Dversion=${PROJECT_VERSION} -Drecipe=${arg_RECIPE} -Dgpus=${arg_GPUS}
            -Dmin_driver=${min_driver} -Dwork=${work} "-Dmodules=${modules}"
            "-Dobjects=$<TARGET_OBJECTS:kernlet_plugin_host>" -P ${generator}
    DEPENDS ${fatbins} kernlet_plugin_host $<TARGET_OBJECTS:kernlet_plugin_host> ${generator}
            ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.cpp.in
    VERBATIM)

  list(TRANSFORM fatbins REPLACE "fatbin$" cu OUTPUT_VARIABLE sources)
  add_library(kernlet-${name} MODULE ${work}/plugin.cpp)
  target_link_libraries(kernlet-${name} PRIVATE kernlet_plugin_host)
  set_target_properties(kernlet-${name} PROPERTIES
    PREFIX ""
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${arg_FOLDER}
    KERNLET_MODULE_SOURCES "${sources}"
    KERNLET_PTX ${arg_PTX})
  kernlet_finish_library(kernlet-${name})
endfunction()
