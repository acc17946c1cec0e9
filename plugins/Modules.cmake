# Reads a family's rows, and writes the source of each of their modules.
#
# A file of rows passes through the C preprocessor, and then holds two kinds of entry:
#   KL_KERNEL(function, "header")                    the header that defines a kernel's function
#   KL_ROW(module, function, decoder, type, tile)    one kernel, named FUNCTION_DECODER_TYPE_TILE
# A module's source includes only the headers of its own rows, and is rewritten only if its text changes. So an edit to
# a kernel or a row recompiles only the modules that hold it.

# The name of a recipe's folder, such as sm90.
function(kernlet_recipe_name recipe result)
  cmake_path(GET recipe FILENAME name)
  string(REGEX REPLACE "^plugin-" "" name ${name})
  set(${result} ${name} PARENT_SCOPE)
endfunction()

# The file of rows that a recipe has for the family in `folder`: the recipe's FAMILY.def, or else the family's
# RECIPE.def, or else its rows.def.
function(kernlet_rows_file recipe folder result)
  cmake_path(GET folder FILENAME family)
  kernlet_recipe_name(${recipe} name)
  foreach(rows ${recipe}/${family}.def ${folder}/${name}.def ${folder}/rows.def)
    file(GLOB found CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${rows})
    if(found)
      set(${result} ${rows} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "${PROJECT_SOURCE_DIR}/${folder} has no rows.def")
endfunction()

function(kernlet_preprocess_rows rows result)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -E -x c++ -I${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/${rows}
                  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\"[^\"\n]+\\.def\"" read "${text}")  # The line markers name every file that was read.
  list(TRANSFORM read REPLACE "\"" "")
  list(REMOVE_DUPLICATES read)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${read})
  string(REGEX REPLACE "\n#[^\n]*|[ \t\n]" "" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

# Writes DESTINATION/MODULE.cu for each module that a recipe has for the families in `folders`. The result lists them.
function(kernlet_write_modules recipe folders destination result)
  set(written "")
  foreach(folder IN LISTS folders)
    kernlet_rows_file(${recipe} ${folder} rows)
    kernlet_preprocess_rows(${rows} text)
    string(REGEX MATCHALL "KL_ROW\\([a-z0-9_]+" modules "${text}")
    list(TRANSFORM modules REPLACE "KL_ROW\\(" "")
    list(REMOVE_DUPLICATES modules)
    foreach(module IN LISTS modules)
      if(DEFINED family_of_${module})
        message(FATAL_ERROR "${folder} and ${family_of_${module}} both have a module named ${module}")
      endif()
      set(family_of_${module} ${folder})
      set(includes \"${recipe}/traits.hpp\" \"${folder}/kernels/vocabulary.hpp\" \"plugins/kernels/module.cuh\")
      set(kernels "")
      string(REGEX MATCHALL "KL_ROW\\(${module},[^)]*" own_rows "${text}")
      foreach(row IN LISTS own_rows)
        string(REPLACE "," ";" words ${row})
        list(POP_FRONT words)
        list(GET words 0 function)
        if(NOT text MATCHES "KL_KERNEL\\(${function},([^)]+)")
          message(FATAL_ERROR "${rows} has a row of ${function}, but no KL_KERNEL that names its header")
        endif()
        list(APPEND includes ${CMAKE_MATCH_1})
        list(JOIN words _ name)
        list(JOIN words ", " words)
        string(APPEND kernels "KL_DEFINE_KERNEL(${name}, ${words})\n")
      endforeach()
      list(REMOVE_DUPLICATES includes)
      list(JOIN includes "\n#include " includes)
      file(CONFIGURE OUTPUT ${destination}/${module}.cu CONTENT "#include ${includes}\n\n${kernels}" @ONLY)
    endforeach()
    list(APPEND written ${modules})
  endforeach()
  set(${result} ${written} PARENT_SCOPE)
endfunction()
