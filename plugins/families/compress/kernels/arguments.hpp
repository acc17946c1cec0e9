// What the host passes to the compressor's kernels, and the memory that they share.
#pragma once

#include "core/formats/compressed/quantizer.hpp"
#include "core/formats/compressed/summary.hpp"
#include "core/formats/compressed/tile.hpp"
#include "plugins/families/compress/kernels/tile.hpp"

namespace kernlet::kernels {

static_assert(compressed::kTileLanes == kWarpSize, "a warp takes a tile");

// The type that an element is computed in, and an integer of its size.
template <class T>
struct Element {
  using Real = float;
  using Bits = u16;
};
template <>
struct Element<F8E4m3> {
  using Real = float;
  using Bits = u8;
};
template <>
struct Element<F8E5m2> : Element<F8E4m3> {};
template <>
struct Element<F32> {
  using Real = float;
  using Bits = u32;
};
template <>
struct Element<F64> {
  using Real = double;
  using Bits = u64;
};

// A warp's shared memory holds its tile as a row for each lane, and at another time the tile's body. The rows are
// padded, so that the lanes' 16-byte accesses meet no bank twice.
template <class T>
struct TileLayout {
  static constexpr int kRowVectors = compressed::kLaneLength * sizeof(T) / 16;
  static constexpr int kPitch = kRowVectors + 1;
  static constexpr int kRowsBytes = 16 * kPitch * kWarpSize;
  // The encoder may touch a word past the body, so there is a spare vector.
  static constexpr int kBodyBytes =
      round_up(compressed::most_packed_bytes(compressed::kTileLength * sizeof(T)), 16) + 16;
};

// An encoder that does not stage its input needs room only for the bodies.
template <class T, CompressTile kTile>
constexpr int kTileBufferBytes = kTile.stages_input ? TileLayout<T>::kRowsBytes : TileLayout<T>::kBodyBytes;
template <class T, CompressTile kTile>
constexpr int kBatchBufferBytes = kTile.chunks_per_block * kTile.warps * kTileBufferBytes<T, kTile>;

constexpr int kBufferTurns = 2;  // The warps that share a buffer in compress_in_turns.

// An array or a piece of one, as an encoder takes it.
struct ArrayToEncode {
  const void* x;
  u64* chunk_bytes;
  u32* index;  // Null if the stream has no room for it. Like the header, it is aligned only to 4 bytes.
  u8* chunks;
  u64* states;  // The look-back's, one for each batch of chunks.
  i64 count;
  i64 first_chunk;
  i64 room;         // The bytes of `chunks`.
  i64 first_batch;  // Among all of the launch.
  i64 batches;
  bool has_own_chunks;  // `chunks` starts at this piece's first chunk, not at the stream's.

  [[nodiscard]] KL_PORTABLE bool only_counts() const { return room == 0 && index == nullptr; }
};

// What only the device knows of it.
struct FoundOnDevice {
  u64 earlier_bytes;                    // The size of the chunks of earlier pieces.
  compressed::Quantizer<float> narrow;  // For f32, f16 and bf16.
  compressed::Quantizer<double> wide;   // For f64.

  KL_PORTABLE void set_bound(int dtype, double bound, double fill) {
    if (dtype == F64::kDtype) {
      wide = {dtype, bound, fill};
    } else {
      narrow = {dtype, bound, fill};
    }
  }

  template <class Real>
  [[nodiscard]] KL_PORTABLE const compressed::Quantizer<Real>& quantizer() const {
    if constexpr (sizeof(Real) == 8) {
      return wide;
    } else {
      return narrow;
    }
  }
};

// The start of an encoder's scratch.
struct EncoderState {
  u64 next_batch;  // The counter from which blocks draw their batches.
  FoundOnDevice found;
};

// One of many whole arrays, with all that is handed on between its kernels.
struct ListedArray {
  ArrayToEncode to_encode;
  FoundOnDevice found;
  compressed::Header header;
  u32* stored_header;
  i64* size;
  u64 capacity;
  u64 chunk_bytes;
  double bound;
  compressed::Summary summary;
};

// Null for one array.
struct ArrayList {
  ListedArray* arrays;
  u32* owners;  // Each batch's array.
};

struct SummaryArguments {
  const void* x;
  compressed::Summary* summary;
  double* bound;  // For find_bound.
  i64 count;
  double fill;
  double share;  // The relative bound.
  bool of_rms;
  ArrayList list;  // With this, a block takes a batch, or in find_bound an array.
  i64 batch_length;
};

struct StartArguments {
  ArrayToEncode array;
  EncoderState* state;
  const double* found_bound;  // Null if `bound` holds it.
  double bound;
  double fill;
  int dtype;
};

struct ArrayToList {
  const void* x;
  u8* packed;
  i64* size;
  i64 capacity;
  u32 first_batch;
  u32 batches;
  i64 rank;
  i64 shape[compressed::kMostAxes];
};

struct ListArguments {
  static constexpr int kMostArrays = 35;

  ArrayList list;
  EncoderState* state;
  u64* states;
  const double* found_bound;
  double bound;
  double fill;
  int dtype;
  u32 first_array;
  bool summarizes;
  ArrayToList arrays[kMostArrays];
};
static_assert(sizeof(ListArguments) <= 4096);

struct CompressArguments {
  EncoderState* state;
  ArrayToEncode array;  // compress_listed takes the list instead.
  ArrayList list;
  const compressed::Contest* contest;  // Null, or the kernel does nothing if the bricks have won.
  i64 handicap;
  // What a block prefetches into L2: its own part of these bytes.
  const u8* ahead;
  i64 ahead_bytes;
};

// The bytes that an encoder may write past a brick's room: the raw bits of a block of steps.
constexpr int kBrickSlack = compressed::kBlockSteps * compressed::kBrickLanes * 4 + 16;

struct BrickArguments {
  EncoderState* state;
  ArrayToEncode array;
  u8* slots;  // One for each warp: the symbols, room to park a small brick, and then the brick.
  i64 slot_bytes;
  i64 symbol_bytes;
  i64 parking_bytes;
  compressed::BrickGrid grid;
  compressed::BrickBox bricks;
  compressed::Pitches pitches;
  int dtype;
};

struct FinishArguments {
  compressed::Header header;
  const double* found_bound;
  const u64* chunk_bytes;
  u32* stored_header;  // Null if the stream has no room for it.
  i64* size;
  Report* report;
  u64 capacity;
  double bound;
  double fill;
  const compressed::Contest* contest;  // Null, or the header is that of the fast level unless the bricks have won.
  i64 handicap;
  const ListedArray* listed;  // Null, or each block finishes one of these.
};

// The decoder's scratch: what the header says, once it has been checked.
struct alignas(16) OpenedStream {
  const u32* index;  // Biased, so that chunk numbers index it. Null if the stream is refused.
  const u8* chunks;  // Biased, so that the index's entries are offsets from it.
  u64 first_byte;    // This and end_byte bound the chunks that are present.
  u64 end_byte;
  u64 all_bytes;
  i64 count;
  i64 first_chunk;  // Biased, so that a block's index gives its chunk.
  i64 end_chunk;
  compressed::Method method;
  double step;
  void* y;  // It takes `wanted` values from `first` on, which are those of the box if there is one.
  i64 first;
  i64 wanted;
  i64 earlier_values;
};

struct DecoderShared {
  OpenedStream* opened;
  u32* owners;       // Each block's stream, or null for one.
  const u32* index;  // If this and `chunks` are null, both follow the header.
  const u8* chunks;
  i64 chunk_bytes;
  Report* report;
  int dtype;
};

struct StreamToOpen {
  const u8* packed;
  void* y;
  i64 packed_bytes;
  i64 first;  // These three stand in for the request's, if there are many streams.
  i64 count;
  i64 earlier_values;
  u32 first_block;  // Its blocks in `decompress`.
  u32 blocks;
  u16 first_opener;  // And in open_streams.
  u16 openers;
};

struct OpenArguments {
  static constexpr int kMostStreams = 56;

  DecoderShared common;
  compressed::Request request;
  int first_stream;
  int count;
  StreamToOpen streams[kMostStreams];
};
static_assert(sizeof(OpenArguments) <= 4096);

struct DecompressArguments {
  DecoderShared common;
  compressed::Selection box;  // Of rank 0 if there is none.
  u32 prefetched_chunks;
};

}  // namespace kernlet::kernels
