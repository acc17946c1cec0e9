cmake_minimum_required(VERSION 3.22)
project(example VERSION 1.0.0 LANGUAGES C CXX)
if(NOT COMMAND kernlet_add_addon)  # kernlet's own tests include this folder.
  find_package(kernlet REQUIRED)
endif()

kernlet_add_addon(example VERSION ${PROJECT_VERSION} HOST_SOURCES host/operations.c host/cases.c FAMILY gpu)
target_link_libraries(kernlet-example-host PRIVATE m)
install(FILES example.h TYPE INCLUDE COMPONENT example)
