// A file's bytes, mapped for reading.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "core/base/error.hpp"

namespace kernlet::files {

class MappedFile {
 public:
  explicit MappedFile(std::string path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(mapping_.get()), size_};
  }
  [[nodiscard]] std::string_view text() const { return {static_cast<const char*>(mapping_.get()), size_}; }

  // Throws an error that names the file.
  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    fail(KL_BAD_DATA, "{}: {}", path_, format_arguments(pattern, fmt::make_format_args(arguments...)));
  }

 private:
  std::string path_;
  size_t size_ = 0;
  std::shared_ptr<void> mapping_;
};

}  // namespace kernlet::files
