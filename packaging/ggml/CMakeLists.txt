# The ggml backend. It reaches the core and the llm add-on through the C API, and links nothing of ggml's.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(ggml-kernlet SHARED ${sources})
target_include_directories(ggml-kernlet PRIVATE include ${PROJECT_SOURCE_DIR}/plugins/addons/llm/include)
target_link_libraries(ggml-kernlet PRIVATE kernlet_base kernlet)
set_target_properties(ggml-kernlet PROPERTIES INSTALL_RPATH $ORIGIN)
# ggml closes a backend's library when it unloads it, and at exit, but keeps the addresses of its devices.
target_link_options(ggml-kernlet PRIVATE $<$<BOOL:${UNIX}>:LINKER:-z,nodelete>)
kernlet_finish_library(ggml-kernlet ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
kernlet_unify(ggml-kernlet)
install(TARGETS ggml-kernlet LIBRARY COMPONENT ggml RUNTIME COMPONENT ggml ARCHIVE COMPONENT ggml)
install(DIRECTORY include/kernlet TYPE INCLUDE COMPONENT ggml)
