file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp check/*.cpp)
# The header is installed with the add-on. Everything that is built from here on finds it as a program would.
include_directories(include)
kernlet_add_addon(llm VERSION ${PROJECT_VERSION} HOST_SOURCES ${sources} FAMILY .)
kernlet_unify(kernlet-llm-host)
install(DIRECTORY include/kernlet TYPE INCLUDE COMPONENT llm)
