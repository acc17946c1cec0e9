// A file that appears whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/base/descriptor.hpp"

namespace kernlet::files {

class OutputFile {
 public:
  // Throws at once if the path exists and may not be replaced.
  OutputFile(std::string path, bool replace);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(uint64_t offset, std::span<const std::byte> bytes);
  void write(uint64_t offset, std::string_view text) { write(offset, std::as_bytes(std::span(text))); }
  void commit();

 private:
  [[noreturn]] void refuse(int error) const;

  std::string path_;
  std::string temporary_path_;
  bool replace_;
  bool has_name_ = false;  // Where the file system allows, it has none until the commit, so a kill leaves nothing.
  Descriptor file_;
};

}  // namespace kernlet::files
