// A compressed stream of any size, as segments: small streams of their own, each with whole chunks of the large one.
#pragma once

#include <functional>

#include "core/client/compression.hpp"
#include "core/client/stream_bytes.hpp"
#include "core/files/byte_streams.hpp"

namespace kernlet::files {

// Joins segments into the very bytes that one call would have given for all their values.
class SegmentWriter {
 public:
  // `shape` is absent if only the end of the input will tell the length of its one axis.
  SegmentWriter(const std::string& path, bool replace, int32_t dtype, const std::optional<Shape>& shape);

  // There is at least one segment, all have the same bound, and all but the last have whole chunks. It changes them.
  void append(std::span<std::byte> segment);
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

class SegmentReader {
 public:
  // Checks the header, and the length if the source is a file.
  explicit SegmentReader(Source& source);

  [[nodiscard]] const kl_compressed_info& info() const { return info_; }

  [[nodiscard]] const compressed::Header& header() const { return header_; }

  // In place of `read`, for a stream that has no segments.
  Bytes read_whole();

  // Calls `visit` for the segments that hold values [first, end), with the index of the segment's first value. Then it
  // checks that a pipe ends with the stream. A segment has at most `segment_length` values, a multiple of a chunk's.
  void read(int64_t first, int64_t end, int64_t segment_length,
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
