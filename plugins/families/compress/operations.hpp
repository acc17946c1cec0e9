// The operations of the compress family. The parts of a stream are vectors of u8. A bound is one f64, or is absent if
// the options hold it.
#pragma once

#include "core/base/operation.hpp"

namespace kernlet::op {

struct OnStream {
  enum Axis : uint8_t { kValues };

  struct Options {
    kl_tensor view = {};  // The caller's whole array, without its data.
    double bound = 0;
    double fill = 0;              // NaN for none.
    int64_t capacity = 0;         // The bytes that the caller has for the whole stream.
    int64_t earlier_values = 0;   // Decompress: in the call's earlier outputs, which a fault's index counts too.
    bool of_rms = false;          // Summarize adds the squares too, and FindBound takes the RMS for the range.
    bool has_own_chunks = false;  // Compress: kChunks is for this piece's chunks, and not for all the stream's.
    bool is_range = false;        // Decompress: the stream may hold more values than `view`.
  };
};

// Adds the vector x to the summary of core/formats/compressed/summary.hpp.
struct Summarize : OnStream {
  static constexpr const char* kName = "summarize";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr TensorSlot kSummary{1, "summary", Access::kUpdate};
};

// Turns the options' share into an absolute bound.
struct FindBound : OnStream {
  static constexpr const char* kName = "find_bound";
  static constexpr TensorSlot kSummary{0, "summary"};
  static constexpr TensorSlot kBound{1, "the bound", Access::kWrite};
};

// Encodes a part of kValues. A chunk that does not fit is only counted.
struct Compress : OnStream {
  static constexpr const char* kName = "compress";
  static constexpr TensorSlot kX{0, "x"};
  static constexpr TensorSlot kBound{1, "the bound"};
  // One u64: the bytes of all chunks so far. The first piece does not read it.
  static constexpr TensorSlot kChunkBytes{2, "the size so far", Access::kWrite};
  static constexpr TensorSlot kIndex{3, "the index", Access::kWrite};  // This piece's entries, or absent.
  static constexpr TensorSlot kChunks{4, "the chunks", Access::kWrite};
};

// Writes the header unless it is absent, and the size as one i64. Reports a stream longer than the capacity.
struct FinishStream : OnStream {
  static constexpr const char* kName = "finish_stream";
  static constexpr TensorSlot kBound{0, "the bound"};
  static constexpr TensorSlot kChunkBytes{1, "the size so far"};
  static constexpr TensorSlot kHeader{2, "the header", Access::kWrite};
  static constexpr TensorSlot kSize{3, "sizes", Access::kWrite};
};

// Decodes a part of kValues. With an index and chunks, the stream is only its header, and they are only y's, with the
// entry before. It also runs for no values.
struct Decompress : OnStream {
  static constexpr const char* kName = "decompress";
  static constexpr TensorSlot kStream{0, "packed"};
  static constexpr TensorSlot kIndex{1, "the index"};
  static constexpr TensorSlot kChunks{2, "the chunks"};
  static constexpr TensorSlot kY{3, "y", Access::kWrite};
};

using CompressOperations = OperationList<Summarize, FindBound, Compress, FinishStream, Decompress>;

}  // namespace kernlet::op
