// Copies that bring a sparse matrix into the form that the tiled kernels take. arguments.hpp describes them.
#pragma once

#include "plugins/families/sparse/kernels/bands.cuh"
#include "plugins/families/sparse/kernels/planes.cuh"

namespace kernlet::kernels {

// A block takes a band, and scatters its entries into shared memory, a strip of the rows at a time. The band's
// columns must rise.
namespace expand_bands {

using Arguments = ExpandArguments;

constexpr int kStripBytes = 4096;
using Strip = u8[sparse::kLongestVector][kStripBytes];

__device__ __forceinline__ u16 half_bits(int dtype, float value) {
  return dtype == F16::kDtype ? F16::from(value).bits : Bf16::from(value).bits;
}

// The whole block calls this, and each thread scatters one entry from `next` on. Returns how many of them lie in
// the strip. Nothing is stored once the band is disordered, since two threads might then have the same column.
template <int kBits, class Value>
__device__ __forceinline__ int scatter_entries(const Arguments& a, Strip& strip, i64 first_column,
                                               const sparse::Span& span, i64 next, bool& is_disordered,
                                               sparse::Fault& fault) {
  const sparse::Pattern& pattern = a.product.pattern;
  const i64 entry = next + threadIdx.x;
  const int rows = entry < span.end ? pattern.rows_in(blockIdx.x) : 0;
  const int dtype = sparse::integer_type(kBits, sparse::is_signed(a.product.a.dtype));
  const u8* line = a.product.a.line(0, pattern.value_line(blockIdx.x, entry));
  const i64 top = pattern.value_place(entry, 0);
  int values[sparse::kLongestVector];
#pragma unroll
  for (int row = 0; row < sparse::kLongestVector; ++row)
    values[row] = row < rows ? sparse::load_integer(line, dtype, top + row) : 0;
  if constexpr (kBits < 8 * sizeof(Value) && sizeof(Value) == 2) {
    const float scale = rows > 0 ? a.product.block_scale(0, blockIdx.x, entry) : 0;
#pragma unroll
    for (int& value : values) value = half_bits(a.product.b.dtype, static_cast<float>(value) * scale);
  }
  const i64 before = rows > 0 && entry > span.begin && !pattern.is_two_of_four ? pattern.index_of(entry - 1) : -1;
  const i64 column = rows > 0 ? pattern.column_of(blockIdx.x, entry, fault) : sparse::Pattern::kElsewhere;
  const bool exists = column != sparse::Pattern::kElsewhere;
  is_disordered |= __syncthreads_or(exists && (column < 0 || column <= before) ? 1 : 0) != 0;
  const bool is_taken = exists && column - first_column < kStripBytes / int{sizeof(Value)};
#pragma unroll
  for (int row = 0; row < sparse::kLongestVector; ++row) {
    if (row < rows && is_taken && !is_disordered)
      reinterpret_cast<Value*>(strip[row])[column - first_column] = static_cast<Value>(values[row]);
  }
  return __syncthreads_count(is_taken ? 1 : 0);
}

template <int kBits, class Value, BandTile kTile>
__device__ __forceinline__ void expand(const Arguments& a, Strip& strip, sparse::Fault& fault) {
  static_assert(kTile.threads() * kChunkBytes == kStripBytes, "a thread has a chunk of each row");
  const int rows = a.product.pattern.rows_in(blockIdx.x);
  u8* to = a.to + (i64{blockIdx.x} << a.product.pattern.vector_shift) * a.pitch;
  const auto chunk_of = [&](u8* row) -> uint4& { return reinterpret_cast<uint4*>(row)[threadIdx.x]; };
  const sparse::Span span = a.product.pattern.entries_of(blockIdx.x, fault);
  i64 next = span.begin;
  bool is_disordered = false;
  for (i64 byte = 0; byte < a.pitch; byte += kStripBytes) {
    // Zero, scatter, store. The barriers in scatter_entries separate the three.
    for (int row = 0; row < rows; ++row) chunk_of(strip[row]) = {};
    for (int taken = kTile.threads(); taken == kTile.threads(); next += taken)
      taken = scatter_entries<kBits, Value>(a, strip, byte / i64{sizeof(Value)}, span, next, is_disordered, fault);
    for (int row = 0; row < rows && byte + threadIdx.x * kChunkBytes < a.pitch; ++row)
      chunk_of(to + row * a.pitch + byte) = chunk_of(strip[row]);
  }
  if (threadIdx.x == 0) a.marks[blockIdx.x] = is_disordered || fault.exists() ? 1 : 0;
}

template <class Arch, class A, class B, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  __shared__ __align__(kChunkBytes) Strip strip;
  ptx::griddep_wait<Arch>();
  sparse::Fault fault;
  const bool has_bytes = sparse::is_integer(a.product.b.dtype);
  switch (sparse::bits_in(a.product.a.dtype)) {
    case 4: has_bytes ? expand<4, u8, kTile>(a, strip, fault) : expand<4, u16, kTile>(a, strip, fault); break;
    case 8: has_bytes ? expand<8, u8, kTile>(a, strip, fault) : expand<8, u16, kTile>(a, strip, fault); break;
    default: expand<16, u16, kTile>(a, strip, fault);
  }
  report_if_any(a.report, fault);
}

}  // namespace expand_bands

// A thread converts eight values. Their rows follow each other without a gap, here and in the copy.
namespace widen_values {

using Arguments = ExpandArguments;

template <class Arch, class A, class T, BandTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const sparse::Product& p = a.product;
  const auto in_row = static_cast<u32>(a.pitch / kChunkBytes);
  const u32 chunk = blockIdx.x * kTile.threads() + threadIdx.x;
  const u32 row = chunk / in_row;
  ptx::griddep_wait<Arch>();
  if (row >= p.pattern.rows.count) return;
  const uint2 packed = sparse::bits_in(p.a.dtype) == 4 ? uint2{reinterpret_cast<const u32*>(p.a.data)[chunk], 0}
                                                       : reinterpret_cast<const uint2*>(p.a.data)[chunk];
  const uint4 exact = floats_of_integers<T>(packed, p.a.dtype);
  AlignedArray<T, 8> values;
  memcpy(&values, &exact, sizeof(exact));
  AlignedArray<float, 8> wide;
#pragma unroll
  for (int i = 0; i < 8; ++i) wide.values[i] = values.values[i].widen();
  const float scale = p.block_scale(0, row, (chunk - row * in_row) * 8);
  store_array<Arch>(reinterpret_cast<T*>(a.to) + u64{chunk} * 8, wide, [&](int) { return scale; });
}

}  // namespace widen_values
}  // namespace kernlet::kernels
