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

constexpr unsigned kEveryPermission = 0777;

// It keeps the permissions of a file that it replaces. A new one is no more open than the inputs.
class OutputFile {
 public:
  // Throws at once if the path exists and may not be replaced.
  OutputFile(const std::string& path, bool replace);
  // For a file of a folder that may be yet to be made. It waits beside `neighbour`.
  struct Unplaced {
    std::string path;
    std::string neighbour;
    unsigned permissions;  // The most that a new one has.
  };
  explicit OutputFile(const Unplaced& place);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(uint64_t offset, std::span<const std::byte> bytes);
  void write(uint64_t offset, std::string_view text) { write(offset, std::as_bytes(std::span(text))); }
  void resize(uint64_t bytes);
  void flush();
  // Takes away all permissions but these.
  void limit_permissions(unsigned permissions);
  // Refuses if an input has changed.
  void commit();
  void move_to(const std::string& path);

 private:
  void open_beside(const std::string& neighbour, unsigned permissions);
  [[noreturn]] void refuse(int error) const { refuse_output(path_, error); }

  std::string path_;
  std::string temporary_path_;
  bool replace_ = false;
  bool has_name_ = false;  // Where the file system allows, it has none until the commit, so a kill leaves nothing.
  Descriptor file_;
};

}  // namespace kernlet::files
