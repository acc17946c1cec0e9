// The values of an npy or raw file, or of a pipe, in row-major order and a few at a time.
#pragma once

#include "core/files/byte_streams.hpp"

namespace kernlet::files {

class ArraySource {
 public:
  // A raw input needs a `dtype`; with no `shape` it has one axis. An npy file must agree with whichever is given.
  // What cannot be streamed is held in memory, up to `most_held` bytes.
  ArraySource(const std::string& path, int32_t dtype, const std::optional<Shape>& shape, int64_t most_held);

  [[nodiscard]] int32_t dtype() const { return dtype_; }
  // Nothing for a raw pipe that was given none.
  [[nodiscard]] const std::optional<Shape>& shape() const { return shape_; }

  // Fills `to`, or at the end a part of it. Throws if the input's length does not fit the type and shape.
  std::span<std::byte> read(std::span<std::byte> to);

  // In place of `read`: all values, mapped if they are in a file. `reason` says what for.
  std::span<const std::byte> whole(std::string_view reason);

  // Comes before the first read, if `restart` will be needed. `reason` says what for.
  void allow_restart(std::string_view reason);
  void restart();

 private:
  const Bytes& hold(std::string_view reason);
  void check_length(int64_t bytes, bool is_all) const;

  std::string path_;
  Source source_;
  std::optional<MappedFile> mapped_;
  int32_t dtype_;
  std::optional<Shape> shape_;
  int64_t most_held_;
  std::optional<Bytes> held_;
  int64_t position_ = 0;
};

}  // namespace kernlet::files
