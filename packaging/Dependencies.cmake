# The libraries that are compiled in from their headers. Each one's folder is linked into one of our own, so that a cross
# compiler sees them without the rest of /usr/include.
include(FetchContent)
set(dependency_folder ${PROJECT_BINARY_DIR}/dependencies)
file(MAKE_DIRECTORY ${dependency_folder})

function(kernlet_use_headers header package repository tag)
  cmake_path(GET header PARENT_PATH name)
  find_path(KERNLET_INCLUDE_${name} ${header} PATHS /usr/local/include /usr/include NO_CMAKE_FIND_ROOT_PATH)
  set(found ${KERNLET_INCLUDE_${name}})
  if(NOT found AND KERNLET_FETCH)
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
                         GIT_SUBMODULES "" SOURCE_SUBDIR no_build)
    FetchContent_MakeAvailable(${name})
    FetchContent_GetProperties(${name} SOURCE_DIR fetched)
    set(found ${fetched}/include)
  elseif(NOT found)
    message(FATAL_ERROR "${header} was not found. Install ${package} or its equivalent, or set KERNLET_FETCH to download it.")
  endif()
  file(CREATE_LINK ${found}/${name} ${dependency_folder}/${name} SYMBOLIC)
endfunction()

kernlet_use_headers(fmt/format.h libfmt-dev fmtlib/fmt 9.1.0)
kernlet_use_headers(spdlog/logger.h libspdlog-dev gabime/spdlog v1.10.0)
kernlet_use_headers(nlohmann/json.hpp nlohmann-json3-dev nlohmann/json v3.11.2)
kernlet_use_headers(CLI/CLI.hpp libcli11-dev CLIUtils/CLI11 v2.1.2)
include_directories(SYSTEM ${dependency_folder})
