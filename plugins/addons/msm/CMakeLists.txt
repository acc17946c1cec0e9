file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp check/*.cpp)
# The header is installed with the add-on. Everything that is built from here on finds it as a program would.
include_directories(include)
kernlet_add_addon(msm VERSION ${PROJECT_VERSION} HOST_SOURCES ${sources} FAMILY .)
find_package(Threads REQUIRED)
target_link_libraries(kernlet-msm-host PUBLIC Threads::Threads)
target_compile_options(kernlet-msm-host PRIVATE $<$<CONFIG:RelWithDebInfo>:-O1>  # Under a sanitizer it would crawl.
                       $<$<BOOL:${KERNLET_FUZZ}>:-fsanitize=fuzzer-no-link>)
kernlet_unify(kernlet-msm-host)
install(DIRECTORY include/kernlet TYPE INCLUDE COMPONENT msm)
