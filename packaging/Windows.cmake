# What MinGW needs.
add_compile_definitions(_FILE_OFFSET_BITS=64 _WIN32_WINNT=0x0A00 NOMINMAX WIN32_LEAN_AND_MEAN)
# GCC cannot align the stack for AVX there.
add_compile_options(-Wa,-muse-unaligned-vector-move)
# The linker's plugin cannot read big objects.
add_compile_options($<$<NOT:$<BOOL:$<TARGET_PROPERTY:INTERPROCEDURAL_OPTIMIZATION>>>:-Wa,-mbig-obj>)
# It warns of AVX-512 vectors as results of calls that it has inlined.
add_compile_options(-Wno-psabi)
set(CMAKE_SHARED_LIBRARY_PREFIX "")
set(CMAKE_IMPORT_LIBRARY_PREFIX "")
set(CMAKE_IMPORT_LIBRARY_SUFFIX .lib)
find_program(KERNLET_DLLTOOL NAMES llvm-dlltool llvm-dlltool-22 llvm-dlltool-19 REQUIRED)

# Replaces the import library by one in Microsoft's own format, which every linker takes.
function(kernlet_rewrite_imports target)
  set(names ${CMAKE_CURRENT_BINARY_DIR}/${target}.def)
  target_link_options(${target} PRIVATE LINKER:--output-def,${names})
  add_custom_command(TARGET ${target} POST_BUILD VERBATIM COMMAND ${KERNLET_DLLTOOL} -m i386:x86-64 -d ${names}
                     -D $<TARGET_FILE_NAME:${target}> -l $<TARGET_LINKER_FILE:${target}>)
endfunction()
