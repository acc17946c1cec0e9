set(fake_driver_folder ${CMAKE_CURRENT_BINARY_DIR}/fake_driver)
file(GLOB fake_driver_sources CONFIGURE_DEPENDS fake_driver/*.cpp)
add_library(fake_driver SHARED ${fake_driver_sources})
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME $<IF:$<BOOL:${WIN32}>,nvcuda,cuda> SOVERSION 1 NO_SONAME OFF
                      CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${fake_driver_folder}
                      RUNTIME_OUTPUT_DIRECTORY ${fake_driver_folder})
target_compile_options(fake_driver PRIVATE -O0)
target_link_libraries(fake_driver PRIVATE kernlet_base)
target_link_options(fake_driver PRIVATE LINKER:--exclude-libs,ALL)
if(KERNLET_PORTABLE)
  return()  # .ci/check-release tests its packages.
endif()

find_package(Catch2 2.13 QUIET)
if(NOT Catch2_FOUND)
  find_package(Catch2 3 REQUIRED)
endif()

add_compile_options(-O0)  # Tests take far longer to compile than to run.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 22)
  add_compile_options(-Wno-c2y-extensions)  # Catch2's macros use __COUNTER__.
endif()

add_library(stub_plugin MODULE loader/stub_plugin.cpp)
set_target_properties(stub_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# The example add-on, built as one inside the tree is. It is not installed, and its plugins are built only by name, so
# another build has no images of them to lend. packaging/addon builds it as an outside project.
if(KERNLET_IMAGES_FROM)
  set(KERNLET_PLUGINS "")
endif()
add_subdirectory(addon EXCLUDE_FROM_ALL)

add_library(stub_nvrtc MODULE plugins/stub_nvrtc.cpp)
set_target_properties(stub_nvrtc PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} CXX_VISIBILITY_PRESET default)

add_executable(abrupt_program core/runtime/abrupt_program.cpp)
target_link_libraries(abrupt_program PRIVATE ${CMAKE_DL_LIBS})

string(COMPARE NOTEQUAL "${KERNLET_SANITIZE}" "" sanitized)
add_library(test_support STATIC support/main.cpp support/support.cpp)
set_source_files_properties(support/main.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)  # It is Catch2's own code.
target_link_libraries(test_support PUBLIC Catch2::Catch2 kernlet_check)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/plugins/addons/llm/include)
target_compile_definitions(test_support PUBLIC
  KERNLET_CATCH_VERSION=${Catch2_VERSION_MAJOR}
  KERNLET_SANITIZED=${sanitized}
  KERNLET_COMMAND="$<TARGET_FILE:kernlet_cli>"
  KERNLET_LIBRARY="$<TARGET_FILE:kernlet>"
  KERNLET_FAKE_DRIVER="$<TARGET_SONAME_FILE:fake_driver>"
  KERNLET_ABRUPT_PROGRAM="$<TARGET_FILE:abrupt_program>"
  KERNLET_STUB_PLUGIN="$<TARGET_FILE:stub_plugin>"
  KERNLET_EXAMPLE_HOST_LIBRARY="$<TARGET_FILE:kernlet-example>"
  KERNLET_STUB_NVRTC="$<TARGET_FILE:stub_nvrtc>"
  KERNLET_PLUGIN_FOLDER="${PROJECT_BINARY_DIR}/lib/kernlet"
  KERNLET_TEST_FILES="${CMAKE_CURRENT_SOURCE_DIR}/data")

# One program, with one CTest test for each file. It links the fake driver, so it never reaches a real GPU.
file(GLOB_RECURSE test_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
add_executable(kernlet_tests)
target_link_libraries(kernlet_tests PRIVATE test_support kernlet_objects fake_driver)
add_dependencies(kernlet_tests stub_plugin stub_nvrtc kernlet-example kernlet-llm kernlet-msm)
if(KERNLET_SANITIZE STREQUAL thread)
  list(FILTER test_files INCLUDE REGEX "/(swap|plan|memory_pool|thread_pool|cuda_device|selftest)_test")
else()
  target_sources(kernlet_tests PRIVATE support/checkpoints.cpp ../plugins/host/xz.cpp)
  # The noise is the compressed text, which xz can only store.
  set(xz_samples ${CMAKE_CURRENT_BINARY_DIR}/xz)
  configure_file(../packaging/api/functions.abi ${xz_samples}/text COPYONLY)
  set(compress ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/plugins/CompressModule.cmake)
  list(INSERT compress 1 -Dpath=text)
  execute_process(COMMAND ${compress} WORKING_DIRECTORY ${xz_samples})
  file(COPY_FILE ${xz_samples}/text.xz ${xz_samples}/noise)
  list(TRANSFORM compress REPLACE =text$ =noise)
  execute_process(COMMAND ${compress} WORKING_DIRECTORY ${xz_samples})
  target_compile_definitions(test_support PUBLIC KERNLET_XZ_SAMPLES="${xz_samples}")
  target_link_libraries(kernlet_tests PRIVATE kernlet_files_static)
  add_dependencies(kernlet_tests kernlet_cli abrupt_program)
endif()
if(NOT KERNLET_SANITIZE)
  list(FILTER test_files EXCLUDE REGEX /selftest_test)  # The command runs it instead, with the large cases.
else()
  list(FILTER test_files EXCLUDE REGEX /allocation_test)  # It replaces operator new, as a sanitizer does.
endif()
target_sources(kernlet_tests PRIVATE ${test_files})
kernlet_unify(kernlet_tests)

function(kernlet_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()
function(kernlet_skipped_test name reason)
  kernlet_test(${name} sh -c "echo '${reason}' && exit 77")
endfunction()

set(missing_plugins sm75 sm80 sm89 sm90 jit)
list(REMOVE_ITEM missing_plugins none ${KERNLET_BUILT_PLUGINS})
foreach(file IN LISTS test_files)
  cmake_path(GET file STEM tag)
  string(REPLACE _test.cpp "" name ${file})
  if(file MATCHES "^plugins/" AND missing_plugins)
    kernlet_skipped_test(${name} "it needs the usual plugins")
  elseif(tag STREQUAL selftest_test)  # Under a sanitizer it is the longest, so its parts run side by side.
    foreach(family matmul quantize compress sparse optimize llm msm)
      kernlet_test(${name}/${family} kernlet_tests "the CPU passes the conformance suite for ${family}")
    endforeach()
  else()
    kernlet_test(${name} kernlet_tests --filenames-as-tags "[#${tag}]~[may_skip]")
    # CTest can only skip a whole test, so the case that may be skipped is one of its own.
    file(STRINGS ${file} may_skip REGEX "\\[may_skip\\]")
    if(may_skip)
      kernlet_test(${name}/may_skip kernlet_tests --filenames-as-tags "[#${tag}][may_skip]")
    endif()
  endif()
endforeach()

set(command $<TARGET_FILE:kernlet_cli>)
if(KERNLET_FUZZ)
  add_executable(kernlet_fuzz fuzz/fuzz.cpp)
  target_link_libraries(kernlet_fuzz PRIVATE kernlet_files_static kernlet_check kernlet)
  add_dependencies(kernlet_fuzz kernlet-msm)
  target_link_options(kernlet_fuzz PRIVATE -fsanitize=fuzzer)
  file(GLOB parsers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/fuzz/seeds fuzz/seeds/*)
  foreach(parser IN LISTS parsers)
    kernlet_test(fuzz/${parser} sh ${CMAKE_CURRENT_SOURCE_DIR}/fuzz/run.sh $<TARGET_FILE:kernlet_fuzz> ${parser})
  endforeach()
endif()
if(KERNLET_SANITIZE)
  return()
endif()

kernlet_test(selftest/cpu ${command} selftest --device cpu --large)

find_path(KERNLET_CUDA_HEADERS cuda.h HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES include)
if(KERNLET_CUDA_HEADERS)
  add_library(driver_declarations OBJECT EXCLUDE_FROM_ALL core/driver/declarations.cpp)  # For the linter.
  target_include_directories(driver_declarations SYSTEM PRIVATE ${KERNLET_CUDA_HEADERS})
  kernlet_test(core/driver/declarations ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}
               -I${KERNLET_CUDA_HEADERS} ${CMAKE_CURRENT_SOURCE_DIR}/core/driver/declarations.cpp)
else()
  kernlet_skipped_test(core/driver/declarations "it needs cuda.h")
endif()

# A test that is skipped unless the first GPU takes the plugin. "auto" means any.
function(kernlet_gpu_test name plugin)
  kernlet_test(${name} sh ${CMAKE_CURRENT_SOURCE_DIR}/gpu/if_gpu.sh ${command} ${plugin} ${ARGN})
  set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
endfunction()
kernlet_gpu_test(selftest/gpu auto ${command} selftest --device cuda)
foreach(plugin IN LISTS KERNLET_BUILT_PLUGINS)
  if(TARGET kernlet-${plugin}-twin)
    kernlet_gpu_test(selftest/${plugin}-twin $<TARGET_FILE:kernlet-${plugin}-twin> ${command} selftest --device cuda)
  endif()
endforeach()

file(GLOB stress_sources CONFIGURE_DEPENDS gpu/*.cpp)
add_executable(kernlet_stress ${stress_sources})
kernlet_unify(kernlet_stress)
target_compile_options(kernlet_stress PRIVATE -O2)
target_link_libraries(kernlet_stress PRIVATE kernlet_check kernlet)
kernlet_test(large_stream ${CMAKE_COMMAND} -E env KERNLET_DEVICE=cpu $<TARGET_FILE:kernlet_stress> stream 9)
set_tests_properties(selftest/cpu large_stream PROPERTIES RESOURCE_LOCK memory)
kernlet_gpu_test(gpu/stream auto $<TARGET_FILE:kernlet_stress> stream 1)
kernlet_gpu_test(gpu/limit auto $<TARGET_FILE:kernlet_stress> limit 1)
kernlet_gpu_test(gpu/sparse auto $<TARGET_FILE:kernlet_stress> sparse 1)
kernlet_gpu_test(gpu/kernels auto $<TARGET_FILE:kernlet_stress> kernels)
kernlet_gpu_test(gpu/fault auto $<TARGET_FILE:kernlet_stress> fault)
if(TARGET kernlet-sm80-twin AND TARGET kernlet-sm90)
  kernlet_gpu_test(gpu/swap sm90 $<TARGET_FILE:kernlet_stress> swap $<TARGET_FILE:kernlet-sm80-twin>)
endif()

set(dist ${CMAKE_CURRENT_BINARY_DIR}/dist)
kernlet_test(packaging/pack sh -c "rm -rf '${dist}' && python3 -B '${PROJECT_SOURCE_DIR}/packaging/release' '${dist}' '${PROJECT_BINARY_DIR}'")
set_tests_properties(packaging/pack PROPERTIES FIXTURES_SETUP dist COST 999)
function(kernlet_package_test name script)
  kernlet_test(${name} sh ${CMAKE_CURRENT_SOURCE_DIR}/packaging/${script}.sh ${dist} ${fake_driver_folder} ${ARGN})
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED dist)
endfunction()
foreach(kind archives debs wheels nuget_libraries rust)
  kernlet_package_test(packaging/${kind} ${kind})
endforeach()
foreach(part cpu gpu)
  kernlet_package_test(packaging/addon/${part} addon ${part} ${CMAKE_COMMAND})
endforeach()
# Each release's examples, compiled against its own headers, must run on this library.
file(GLOB releases CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/data/api data/api/*)
foreach(part cpu swap dotnet cuda)
  kernlet_package_test(examples/${part} examples ${part})
  foreach(release IN LISTS releases)
    kernlet_package_test(examples/${release}/${part} examples ${part} ${release})
  endforeach()
endforeach()
kernlet_test(packaging/old_toolkit sh ${CMAKE_CURRENT_SOURCE_DIR}/packaging/old_toolkit.sh ${CMAKE_COMMAND})

kernlet_test(python/environment sh ${CMAKE_CURRENT_SOURCE_DIR}/python/environment.sh)
kernlet_test(python sh ${CMAKE_CURRENT_SOURCE_DIR}/python/run.sh ${dist} ${fake_driver_folder} -q)
set_tests_properties(python/environment PROPERTIES FIXTURES_SETUP python TIMEOUT 3600 COST 1000)
set_tests_properties(python PROPERTIES FIXTURES_REQUIRED "dist;python" RESOURCE_LOCK gpu COST 998)

if(TARGET kernlet-sm80)
  kernlet_test(plugins/fit_costs ${PROJECT_SOURCE_DIR}/build/python/bin/python -B ${CMAKE_CURRENT_SOURCE_DIR}/plugins/check_fit.py
               ${PROJECT_BINARY_DIR})
  set_tests_properties(plugins/fit_costs PROPERTIES FIXTURES_REQUIRED python)
endif()

kernlet_test(ggml/environment sh ${CMAKE_CURRENT_SOURCE_DIR}/ggml/environment.sh)
kernlet_test(ggml sh ${CMAKE_CURRENT_SOURCE_DIR}/ggml/run.sh ${dist} ${fake_driver_folder} -q)
set_tests_properties(ggml/environment PROPERTIES FIXTURES_SETUP llama.cpp)
set_tests_properties(ggml PROPERTIES FIXTURES_REQUIRED "dist;python;llama.cpp" COST 997)

# These compile a few kernels. .ci/check-release compiles all of each recipe.
if(TARGET kernlet-jit)
  set(with_jit sh ${CMAKE_CURRENT_SOURCE_DIR}/plugins/compile_with_jit.sh ${command} ${fake_driver_folder})
  foreach(gpu 6.1 7.5 8.0 8.9 9.0 13.0)
    kernlet_test(nvrtc/${gpu} ${with_jit} ${gpu} dequantize ${CMAKE_CURRENT_SOURCE_DIR}/data/gguf/cases.gguf
                 ${CMAKE_CURRENT_BINARY_DIR}/nvrtc-${gpu}.npy --tensor Q8_0.encoded --force)
  endforeach()
  # NVRTC instantiates more than nvcc does, and so finds other faults in the matmul kernels' templates.
  foreach(gpu 8.0 9.0)
    kernlet_test(nvrtc/matmul-${gpu} ${with_jit} ${gpu} matmul ${CMAKE_CURRENT_SOURCE_DIR}/data/gguf/cases.gguf --tensor Q8_0.encoded
                 --input ${CMAKE_CURRENT_BINARY_DIR}/nvrtc-${gpu}.npy --dtype f16 --output ${CMAKE_CURRENT_BINARY_DIR}/product-${gpu}.npy --force)
    set_tests_properties(nvrtc/${gpu} PROPERTIES FIXTURES_SETUP decoded-${gpu})
    set_tests_properties(nvrtc/matmul-${gpu} PROPERTIES FIXTURES_REQUIRED decoded-${gpu})
  endforeach()
  kernlet_gpu_test(selftest/jit jit ${command} selftest --device cuda)
endif()

# So that the compiler's warnings and the linter see them.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/examples/*.c ${PROJECT_SOURCE_DIR}/docs/examples/*.cpp)
add_library(built_elsewhere OBJECT ${examples} fuzz/fuzz.cpp core/check/selftest_test.cpp)
target_link_libraries(built_elsewhere PRIVATE kernlet_files_static test_support)

