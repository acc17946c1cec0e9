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

struct SummaryArguments {
  const void* x;
  compressed::Summary* summary;
  double* bound;  // For find_bound.
  i64 count;
  double fill;
  double share;  // The relative bound.
  bool of_rms;
};

// The encoder's scratch. The look-back's status words follow it, one for each batch of chunks.
struct EncoderState {
  u64 next_batch;                       // The counter from which blocks draw their batches.
  u64 earlier_bytes;                    // The size of the chunks of earlier pieces.
  compressed::Quantizer<float> narrow;  // For f32, f16 and bf16.
  compressed::Quantizer<double> wide;   // For f64.
};

struct CompressArguments {
  const void* x;
  const double* found_bound;  // Null if `bound` holds it.
  u64* chunk_bytes;
  u32* index;  // Null if the stream has no room for it. Like the header, it is aligned only to 4 bytes.
  u8* chunks;
  EncoderState* state;
  i64 count;
  i64 first_chunk;
  i64 room;              // The bytes of `chunks`.
  i64 prefetched_bytes;  // How far ahead of its own values a block prefetches into L2.
  double bound;
  double fill;
  int dtype;
  bool has_own_chunks;  // `chunks` starts at this piece's first chunk, not at the stream's.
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
};

// The decoder's scratch: what the header says, once it has been checked.
struct alignas(16) OpenedStream {
  const u32* index;  // Biased, so that chunk numbers index it. Null if the stream is refused.
  const u8* chunks;  // Biased, so that the index's entries are offsets from it.
  u64 first_byte;    // This and end_byte bound the chunks that are present.
  u64 end_byte;
  u64 all_bytes;
  i64 count;
  double step;
};

struct DecompressArguments {
  const u8* packed;
  const u32* index;  // If this and `chunks` are null, both follow the header.
  const u8* chunks;
  void* y;
  OpenedStream* opened;
  Report* report;
  i64 packed_bytes;
  i64 chunk_bytes;
  u64 capacity;
  i64 first;
  i64 count;
  i64 whole;  // The count that the stream must have, or -1.
  i64 earlier_values;
  u32 prefetched_chunks;
  int dtype;
};

}  // namespace kernlet::kernels
