# Run at build time: writes `path`.xz, which plugins/host/xz.cpp unpacks. A higher level only takes more memory.
file(ARCHIVE_CREATE OUTPUT ${path}.xz PATHS ${path} FORMAT raw COMPRESSION XZ COMPRESSION_LEVEL 6)
