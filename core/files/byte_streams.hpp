// Files and pipes that are read or written from start to end. The path "-" is standard input or output.
#pragma once

#include <optional>

#include "core/client/host_array.hpp"
#include "core/files/mapped_file.hpp"
#include "core/files/output_file.hpp"

namespace kernlet::files {

class Source {
 public:
  explicit Source(const std::string& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  // The bytes yet to be read. Nothing for a pipe.
  [[nodiscard]] std::optional<int64_t> remaining() const;

  // Each gives fewer bytes only at the end.
  std::span<const std::byte> peek(size_t count);
  size_t read(std::span<std::byte> to);
  int64_t skip(int64_t count);
  // Its memory grows as the bytes arrive, so a false count allocates nothing.
  Bytes read_up_to(int64_t count);

  // For a file only: moves on, or back if `distance` is negative.
  void seek(int64_t distance);

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    refuse_path(name_, pattern, arguments...);
  }

 private:
  size_t read_from_file(std::span<std::byte> to);

  std::string name_;
  Descriptor file_;
  std::optional<int64_t> unread_;  // Of a file, not counting `peeked_`.
  Bytes peeked_;
};

// A file appears only at the commit. A pipe gets its bytes at once.
class Sink {
 public:
  Sink(const std::string& path, bool replace);

  static bool is_standard_output(const std::string& path);

  // Null for a pipe.
  OutputFile* file() { return file_ ? &*file_ : nullptr; }
  void append(std::span<const std::byte> bytes);
  void commit();

 private:
  std::string name_;
  std::optional<OutputFile> file_;
  Descriptor pipe_;
  uint64_t written_ = 0;
};

// A temporary file without a name, for bytes whose place in the output is not yet known.
class Spool {
 public:
  explicit Spool(const std::string& folder);

  void append(std::span<const std::byte> bytes);
  void empty_into(Sink& sink);

 private:
  std::string name_;
  Descriptor file_;
};

}  // namespace kernlet::files
