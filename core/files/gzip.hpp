// Files in gzip, which the system's zlib unpacks, and tar archives inside them.
#pragma once

#include <vector>

#include "core/files/mapped_file.hpp"

namespace kernlet::files {

inline bool is_gzip(const MappedFile& file) { return file.text().starts_with("\x1F\x8B"); }

std::string gunzip(const MappedFile& file);

struct TarMember {
  std::string_view name;  // Without its folders.
  std::string_view contents;
};

// The archive's regular files. It is empty if the bytes are no tar archive.
std::vector<TarMember> tar_members(const MappedFile& archive);

}  // namespace kernlet::files
