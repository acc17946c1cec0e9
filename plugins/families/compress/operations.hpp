// The operations of the compress family. The parts of a stream are vectors of u8. A bound is one f64, or is absent if
// the options hold it.
#pragma once

#include <span>

#include "core/base/operation.hpp"
#include "core/formats/compressed/container.hpp"

namespace kernlet::op {

struct OnStream {
  enum Axis : uint8_t { kValues };

  struct Options {
    kl_tensor view = {};  // The caller's whole array, without its data.
    double bound = 0;
    double fill = 0;       // NaN for none.
    int64_t capacity = 0;  // The bytes that the caller has for the whole stream.
    compressed::Method method = compressed::Method::kFast;
    bool is_complex = false;
    bool of_rms = false;          // Summarize adds the squares too, and FindBound takes the RMS for the range.
    bool has_own_chunks = false;  // Compress: kChunks is for this piece's chunks, and not for all the stream's.
    // CompressBricks: the piece's bricks, which follow each other in the stream, and how x holds them.
    compressed::BrickBox bricks = {};
    compressed::Pitches pitches = {};

    [[nodiscard]] compressed::Header header(compressed::Method of) const {
      compressed::Header own = compressed::header_for(view.dtype, view.rank, view.shape, of);
      own.flags = is_complex ? compressed::Header::kIsComplex : 0;
      return own;
    }
    // How much longer the index of bricks is than that of chunks.
    [[nodiscard]] int64_t handicap() const {
      return header(compressed::Method::kBricks).chunks_start() - header(compressed::Method::kFast).chunks_start();
    }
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
  // Optional: once the bricks have won, nothing more is done. kChunkBytes may be its second size.
  static constexpr TensorSlot kContest{5, "both sizes"};
};

struct CompressExponents : Compress {
  static constexpr const char* kName = "compress_exponents";
};

// x is a vector, or has rank 4.
struct CompressBricks : Compress {
  static constexpr const char* kName = "compress_bricks";
};

// Writes the header unless it is absent, and the size as one i64. Reports a stream longer than the capacity.
struct FinishStream : OnStream {
  static constexpr const char* kName = "finish_stream";
  static constexpr TensorSlot kBound{0, "the bound"};
  static constexpr TensorSlot kChunkBytes{1, "the size so far"};
  static constexpr TensorSlot kHeader{2, "the header", Access::kWrite};
  static constexpr TensorSlot kSize{3, "sizes", Access::kWrite};
  static constexpr TensorSlot kContest{4, "both sizes"};  // Optional: the header is that of the winner.
};

// Decodes a selection, and also runs for no values. With an index and chunks, the stream is only its header, and they
// are only those from `first_chunk` on, with the entry before.
struct Decompress {
  static constexpr const char* kName = "decompress";
  static constexpr TensorSlot kStream{0, "packed"};
  static constexpr TensorSlot kIndex{1, "the index"};
  static constexpr TensorSlot kChunks{2, "the chunks"};
  static constexpr TensorSlot kY{3, "y", Access::kWrite};

  using Options = compressed::Request;
};

// The same for a selection that is a box.
struct DecompressBox : Decompress {
  static constexpr const char* kName = "decompress_box";
};

// The options of an operation on many arrays: `Shared`, and then an `Each` for every array.
template <class Shared, class Each>
struct OnMany {
  static_assert(sizeof(Shared) % alignof(Each) == 0);
  using Options = Shared;
  using Array = Each;

  static constexpr TensorSlot of_array(int64_t array, TensorSlot slot) {
    slot.index += static_cast<int>(2 * array);
    return slot;
  }
  static std::span<const Each> arrays_in(const JobView& job) {
    const Shared& shared = job.options<OnMany>();
    return {reinterpret_cast<const Each*>(&shared + 1), static_cast<size_t>(shared.arrays)};
  }
};

struct BatchOfArrays {
  int64_t arrays;
  double bound;
  double fill;
  bool summarizes;  // The bound is a share of each array's own range or RMS.
  bool of_rms;
};

struct ArrayInBatch {
  int64_t number;  // Its place in kSizes.
  int64_t rank;
  int64_t shape[KL_MAX_RANK];
};

// All steps of the fast level for whole arrays of f32, f16 or bf16, in a GPU's memory. The second array's slots follow
// the first's.
struct CompressMany : OnMany<BatchOfArrays, ArrayInBatch> {
  static constexpr const char* kName = "compress_many";
  static constexpr TensorSlot kBound{0, "the bound"};
  static constexpr TensorSlot kSizes{1, "sizes", Access::kWrite};
  static constexpr TensorSlot kX{2, "x"};
  static constexpr TensorSlot kPacked{3, "packed", Access::kWrite};
};

struct BatchOfStreams {
  int64_t arrays;
  bool are_ranges;
};

struct StreamInBatch {
  int64_t first;
  int64_t earlier_values;
};

struct DecompressMany : OnMany<BatchOfStreams, StreamInBatch> {
  static constexpr const char* kName = "decompress_many";
  static constexpr TensorSlot kPacked{0, "packed"};
  static constexpr TensorSlot kY{1, "y", Access::kWrite};
};

using CompressOperations = OperationList<Summarize, FindBound, Compress, CompressExponents, CompressBricks,
                                         FinishStream, Decompress, DecompressBox, CompressMany, DecompressMany>;

}  // namespace kernlet::op
