// A file that appears whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/base/descriptor.hpp"

namespace kernlet::files {

// The folder that holds `path`, ending in a slash.
std::string folder_of(const std::string& path);
// A new hidden name in that folder.
std::string temporary_beside(const std::string& path);
[[noreturn]] void refuse_output(const std::string& path, int error);

class OutputFile {
 public:
  // Throws at once if the path exists and may not be replaced.
  OutputFile(const std::string& path, bool replace);
  // For a file of the folder `path`, which is yet to be made.
  struct Unplaced {
    std::string path;
  };
  explicit OutputFile(const Unplaced& place);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(uint64_t offset, std::span<const std::byte> bytes);
  void write(uint64_t offset, std::string_view text) { write(offset, std::as_bytes(std::span(text))); }
  void resize(uint64_t bytes);
  void flush();
  void commit() { commit_as(path_); }
  void commit_as(const std::string& path);

 private:
  void open_beside_path();
  [[noreturn]] void refuse(int error) const { refuse_output(path_, error); }

  std::string path_;
  std::string temporary_path_;
  bool replace_ = false;
  bool has_name_ = false;  // Where the file system allows, it has none until the commit, so a kill leaves nothing.
  Descriptor file_;
};

}  // namespace kernlet::files
