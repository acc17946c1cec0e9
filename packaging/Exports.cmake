# Makes a shared library export only the C API's names, or those of a version script that follows the target: the
# standard library's templates ignore hidden visibility.
function(kernlet_finish_library target)
  set(exports ${ARGN} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  list(GET exports 0 exports)
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} $<$<CONFIG:Release>:-s>)
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${exports})
  get_target_property(type ${target} TYPE)
  if(WIN32 AND type STREQUAL SHARED_LIBRARY)
    kernlet_rewrite_imports(${target})
  endif()
endfunction()
