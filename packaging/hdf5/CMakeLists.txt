# The HDF5 filter. It has a folder of its own, since HDF5 opens every library on its plugin path.
add_library(h5kernlet MODULE filter.cpp)
target_link_libraries(h5kernlet PRIVATE kernlet ${CMAKE_DL_LIBS})
target_compile_options(h5kernlet PRIVATE $<$<CONFIG:Release>:-Os>)
set_target_properties(h5kernlet PROPERTIES INSTALL_RPATH $ORIGIN/.. LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/kernlet-hdf5)
# HDF5 closes a plugin when it shuts down, and another HDF5 in the process may still use it.
target_link_options(h5kernlet PRIVATE LINKER:-z,nodelete)
target_compile_options(h5kernlet PRIVATE -fno-exceptions)
kernlet_finish_library(h5kernlet ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS h5kernlet LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/kernlet-hdf5 COMPONENT core)
