file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp)
file(GLOB cases CONFIGURE_DEPENDS check/*.cpp)
if(NOT KERNLET_SANITIZE_CHECKS)
  set_source_files_properties(${cases} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
# The header is installed with the add-on. Everything that is built from here on finds it as a program would.
include_directories(include)
kernlet_add_addon(llm VERSION ${PROJECT_VERSION} HOST_SOURCES ${sources} ${cases} FAMILY .)
target_compile_options(kernlet-llm-host PRIVATE $<$<CONFIG:RelWithDebInfo>:-O1>)  # Under a sanitizer it would crawl.
kernlet_unify(kernlet-llm-host)
install(DIRECTORY include/kernlet TYPE INCLUDE COMPONENT llm)
