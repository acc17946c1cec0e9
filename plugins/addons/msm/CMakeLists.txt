file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp check/*.cpp)
# The header is installed with the add-on. Everything that is built from here on finds it as a program would.
include_directories(include)
kernlet_add_addon(msm VERSION ${PROJECT_VERSION} HOST_SOURCES ${sources} FAMILY .)
find_package(Threads REQUIRED)
target_link_libraries(kernlet-msm-host PUBLIC Threads::Threads)
kernlet_unify(kernlet-msm-host)
install(DIRECTORY include/kernlet TYPE INCLUDE COMPONENT msm)
