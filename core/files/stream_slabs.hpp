// A compressed stream of any size, as slabs: small streams of their own, each with whole chunks of the large one.
#pragma once

#include <functional>

#include "core/client/compression.hpp"
#include "core/client/stream_bytes.hpp"
#include "core/files/byte_streams.hpp"

namespace kernlet::files {

// Joins slabs into the very bytes that one call would have given for all their values.
class SlabWriter {
 public:
  // `shape` is absent if only the end of the input will tell the length of its one axis.
  SlabWriter(const std::string& path, bool replace, int32_t dtype, const std::optional<Shape>& shape);

  // There is at least one slab, all have the same bound, and all but the last have whole chunks. It changes them.
  void append(std::span<std::byte> slab);
  // Gives the stream's size.
  int64_t commit();

 private:
  Sink sink_;
  std::optional<Spool> spool_;  // Holds the chunks until the index before them can be written.
  compressed::Header header_;
  bool is_shape_known_;
  int64_t count_ = 0;
  std::vector<u64> index_;
};

bool is_compressed(Source& source);

class SlabReader {
 public:
  // Checks the header, and the length if the source is a file.
  explicit SlabReader(Source& source);

  [[nodiscard]] const kl_compressed_info& info() const { return info_; }

  // Calls `visit` for the slabs that hold values [first, end), with the index of the slab's first value. Then it checks
  // that a pipe ends with the stream. A slab has at most `slab_length` values, a multiple of a chunk's.
  void read(int64_t first, int64_t end, int64_t slab_length,
            const std::function<void(int64_t, std::span<const std::byte>)>& visit);

 private:
  void take(std::span<std::byte> to);
  void skip_to(int64_t position);
  [[noreturn]] void refuse_cut() const;

  Source& source_;
  kl_compressed_info info_;
  compressed::Header header_;
  int64_t position_ = 0;
};

}  // namespace kernlet::files
