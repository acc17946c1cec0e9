// A file's bytes, mapped for reading.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "core/base/error.hpp"

namespace kernlet::files {

// Throws an error that names the file.
template <class... Args>
[[noreturn]] void refuse_path(const std::string& path, fmt::format_string<const Args&...> pattern,
                              const Args&... arguments) {
  fail(KL_BAD_DATA, "{}: {}", path, format_arguments(pattern, fmt::make_format_args(arguments...)));
}

// In any letter case. The suffix is in lower case.
bool has_suffix(std::string_view path, std::string_view suffix);

// Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  // Bytes that the caller keeps, under a name.
  MappedFile(const std::string& path, std::string_view contents);

  [[nodiscard]] const std::string& path() const { return *path_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return std::as_bytes(std::span(text_)); }
  [[nodiscard]] std::string_view text() const { return text_; }
  [[nodiscard]] bool holds(std::span<const std::byte> part) const;

  // Refuses a file that has been written to since it was mapped.
  void require_unchanged() const;
  // Copies `part`, which is of the mapping or of other memory. The mapping's bytes come from the file itself, so that
  // a file that has changed is refused, where reading the mapping would give other values or SIGBUS.
  void read(std::span<const std::byte> part, std::byte* to) const;

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    refuse_path(path(), pattern, arguments...);
  }

 private:
  struct Mapping;

  std::shared_ptr<const std::string> path_;
  std::shared_ptr<const Mapping> mapping_;
  std::string_view text_;
};

}  // namespace kernlet::files
