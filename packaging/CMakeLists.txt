include(CMakePackageConfigHelpers)

install(TARGETS kernlet kernlet_files EXPORT kernlet-targets LIBRARY COMPONENT core)
install(TARGETS kernlet_cli RUNTIME COMPONENT core)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/core/include/kernlet TYPE INCLUDE COMPONENT core)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE NOTICE TYPE DOC COMPONENT core)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kernlet)
install(EXPORT kernlet-targets NAMESPACE kernlet:: FILE kernlet-config.cmake DESTINATION ${cmake_folder} COMPONENT core)
# Every release keeps the API of those before it.
write_basic_package_version_file(kernlet-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kernlet-config-version.cmake DESTINATION ${cmake_folder} COMPONENT core)

file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" prefix_from_pkgconfig ${prefix_from_pkgconfig})
foreach(package kernlet kernlet-files)
  configure_file(${package}.pc.in ${package}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${package}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT core)
endforeach()

# One archive for the core and one for each plugin. They have no top folder, so they unpack over each other.
set(platform linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/dist)
set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL core ${KERNLET_BUILT_PLUGINS})
foreach(component IN LISTS CPACK_COMPONENTS_ALL)
  string(TOUPPER ${component} upper)
  set(CPACK_ARCHIVE_${upper}_FILE_NAME kernlet-${component}-${PROJECT_VERSION}-${platform})
endforeach()
include(CPack)
