include(CMakePackageConfigHelpers)
add_subdirectory(ggml)
if(UNIX)
  add_subdirectory(hdf5)
endif()

# A wheel holds no links, so there a linker script stands in for each.
set(links "")
if(SKBUILD)
  set(links NAMELINK_SKIP)
  foreach(library libkernlet.so libkernlet_files.so)
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${library} "INPUT(${library}.0)\n")
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${library} TYPE LIB COMPONENT core)
  endforeach()
endif()
install(TARGETS kernlet kernlet_files EXPORT kernlet-targets
        LIBRARY COMPONENT core ${links} RUNTIME COMPONENT core ARCHIVE COMPONENT core)
install(TARGETS kernlet_cli RUNTIME COMPONENT core)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/core/include/kernlet TYPE INCLUDE COMPONENT core)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE NOTICE TYPE DOC COMPONENT core)
if(WIN32)  # Its runtime is linked in.
  find_file(KERNLET_MINGW_NOTICE copyright PATHS /usr/share/doc/mingw-w64-common NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  install(FILES ${KERNLET_MINGW_NOTICE} TYPE DOC RENAME NOTICE-mingw-w64 COMPONENT core)
endif()

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kernlet)
install(EXPORT kernlet-targets NAMESPACE kernlet:: DESTINATION ${cmake_folder} COMPONENT core)
install(FILES kernlet-config.cmake DESTINATION ${cmake_folder} COMPONENT core)
if(NOT SKBUILD)
  include(Sdk.cmake)
endif()
# Every release keeps the API of those before it.
write_basic_package_version_file(kernlet-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kernlet-config-version.cmake DESTINATION ${cmake_folder} COMPONENT core)

file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" prefix_from_pkgconfig ${prefix_from_pkgconfig})
if(UNIX)
  set(run_path "-Wl,-rpath,\${libdir} ")
endif()
foreach(package kernlet kernlet-files)
  configure_file(${package}.pc.in ${package}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${package}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT core)
endforeach()

# What `kernlet doctor` tells the user to run in the source folder. Each kind of package replaces it.
if(SKBUILD)
  set(install_command "KERNLET_PLUGINS={plugin} pip install --force-reinstall .")
else()
  string(JOIN " && " install_command "cmake --preset release -DKERNLET_PLUGINS={plugin}" "cmake --build --preset release"
              "cmake --install build/release --prefix {prefix}")
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/kernlet-install.txt "${install_command}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kernlet-install.txt DESTINATION ${KERNLET_CORE_DESTINATION} COMPONENT core)

# For packaging/release.
string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/release.txt CONTENT "version=${PROJECT_VERSION}
summary=${PROJECT_DESCRIPTION}
system=${system}
processor=${CMAKE_SYSTEM_PROCESSOR}
portable=$<BOOL:${KERNLET_PORTABLE}>
plugins=${KERNLET_BUILT_PLUGINS}
")
