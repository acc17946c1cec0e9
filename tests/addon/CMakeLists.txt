cmake_minimum_required(VERSION 3.22)
project(example VERSION 1.0.0 LANGUAGES C)
find_package(kernlet REQUIRED)

add_library(kernlet-example MODULE host/operations.c host/cases.c ../core/api/example_record.c)
target_include_directories(kernlet-example PRIVATE $<TARGET_PROPERTY:kernlet::kernlet,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(kernlet-example PRIVATE m)
set_target_properties(kernlet-example PROPERTIES PREFIX "")
