include(${CMAKE_CURRENT_LIST_DIR}/kernlet-targets.cmake)

if(EXISTS ${CMAKE_CURRENT_LIST_DIR}/kernlet-sdk.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/kernlet-sdk.cmake)
else()
  function(kernlet_add_addon)
    message(FATAL_ERROR "Building an add-on needs kernlet's SDK. Unpack the archive kernlet-sdk over this kernlet, "
                        "or install kernlet from its source with cmake --install.")
  endfunction()
endif()
