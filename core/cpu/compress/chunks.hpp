// The work on one chunk, which each instruction set supplies.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/cpu/kernels.hpp"
#include "core/formats/compressed/quantizer.hpp"
#include "core/formats/compressed/summary.hpp"
#include "core/formats/compressed/tile.hpp"

namespace kernlet::cpu {

// A stream on the host may start at any byte.
template <class T>
T load(const u8* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <class T>
void store(u8* to, T value) {
  std::memcpy(to, &value, sizeof(value));
}

inline u8* bytes_of(const kl_tensor& tensor) { return static_cast<u8*>(tensor.data); }

constexpr int64_t kChunksInTask = 4;

// The values of one chunk, which may be short or empty.
struct ChunkValues {
  u8* data;
  int count;
  int dtype;

  [[nodiscard]] ChunkValues tile(int index) const {
    const int first = std::min(index * compressed::kTileLength, count);
    return {data + int64_t{first} * bytes_of_dtype(dtype), std::min(count - first, compressed::kTileLength), dtype};
  }
  [[nodiscard]] int raw_bytes() const { return static_cast<int>(compressed::raw_body_bytes(count, dtype)); }
};

struct ErrorBound {
  double bound;
  double fill;
  bool codes_exponents;
};

// An encoder may write this far past the largest chunk.
constexpr int64_t kChunkOverrun = 64;

struct ChunkCodec {
  u32 (*checksum_of)(const u8* chunk, int bytes, int64_t number);
  void (*summarize)(const ChunkValues& values, double fill, bool with_squares, compressed::Summary& summary);
  // Returns the chunk's size.
  int (*encode)(const ChunkValues& values, const ErrorBound& bound, int64_t number, u8* chunk);
  // Returns false if the chunk is damaged.
  bool (*decode)(const u8* chunk, int bytes, const compressed::Header& header, int64_t number,
                 const ChunkValues& values);
};

}  // namespace kernlet::cpu
