// Small kernels that run before a product.
#pragma once

#include "core/formats/poison.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// Turns the experts' counts into tiles of tokens, in one block. If the counts are faulty, every tile is empty and y is
// NaN.
namespace list_tiles {

using Arguments = ListArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  ptx::griddep_wait<Arch>();
  u64 tokens_before = 0;
  u64 tiles_before = 0;
  bool is_faulty = false;
#pragma unroll 1
  for (int first = 0; first < a.experts; first += kTile.threads()) {
    const int expert = first + threadIdx.x;
    i64 count = expert < a.experts ? load_index(a.counts, a.wide_counts, expert) : 0;
    if (count < 0 || count > a.all_tokens) {
      report_fault(a.report, Report::kBadCounts, expert);
      is_faulty = true;
      count = 0;
    }
    const i64 token =
        static_cast<i64>(ptx::block_exclusive_sum<kTile.warps, u64>(count, tokens_before)) - a.first_token;
    const auto begin = static_cast<int>(lesser(greater<i64>(token, 0), a.tokens));
    const auto end = static_cast<int>(lesser(greater<i64>(token + count, 0), a.tokens));
    const int tiles = divide_up(end - begin, a.tile_tokens);
    const u64 tile = ptx::block_exclusive_sum<kTile.warps, u64>(tiles, tiles_before);
    for (int i = 0, own = begin; i < tiles; ++i, own += a.tile_tokens)
      a.list[tile + i] = {own, min(end - own, a.tile_tokens), expert};
  }
  if (tokens_before != static_cast<u64>(a.all_tokens)) {
    if (threadIdx.x == 0) report_fault(a.report, Report::kBadCounts, a.experts - 1);
    is_faulty = true;
  }
  if (__syncthreads_or(is_faulty) != 0) {
    tiles_before = 0;
#pragma unroll 1
    for (i64 token = ptx::warp_index(); token < a.tokens; token += kTile.warps) {
#pragma unroll 1
      for (i64 row = ptx::lane_index(); row < a.rows; row += kWarpSize)
        store_poison(a.y, a.y_dtype, token * a.y_stride + row);
    }
  }
  for (i64 tile = tiles_before + threadIdx.x; tile < a.capacity; tile += kTile.threads()) a.list[tile] = {};
}

}  // namespace list_tiles

// Copies a matrix to rows that start at multiples of 16 bytes, a piece of 16 for each thread.
namespace align_rows {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  const i64 byte = (i64{blockIdx.x} * kTile.threads() + threadIdx.x) * 16;
  const i64 row = byte / a.to_pitch;
  if (row >= a.rows) return;
  const i64 along = byte - row * a.to_pitch;
  *reinterpret_cast<uint4*>(a.to + byte) =
      ptx::load_bytes(a.from + row * a.from_pitch + along, static_cast<int>(lesser<i64>(a.row_bytes - along, 16)));
}

}  // namespace align_rows

// Puts the 16-bit columns of x in the order that the weights are stored in, a row for each block. If that is no
// permutation, a place stays NaN.
namespace reorder_inputs {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& a) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  auto* pieces = reinterpret_cast<uint4*>(shared_bytes);
  const auto columns = static_cast<u32>(a.row_bytes / 2);
  const auto piece_count = static_cast<u32>(a.to_pitch / 16);
  for (u32 piece = threadIdx.x; piece < piece_count; piece += kTile.threads()) pieces[piece] = {~0U, ~0U, ~0U, ~0U};
  ptx::griddep_wait<Arch>();
  __syncthreads();
  const auto* from = reinterpret_cast<const u16*>(a.from + blockIdx.x * a.from_pitch);
  u32 first_fault = columns;
#pragma unroll 4
  for (u32 column = threadIdx.x; column < columns; column += kTile.threads()) {
    const u32 stored = a.order[column];
    const u16 value = from[column];
    if (stored < columns) {
      reinterpret_cast<u16*>(shared_bytes)[stored] = value;
    } else {
      first_fault = min(first_fault, column);
    }
  }
  if (first_fault < columns && blockIdx.x == 0) report_fault(a.report, Report::kBadOrder, first_fault);
  __syncthreads();
  auto* to = reinterpret_cast<uint4*>(a.to + blockIdx.x * a.to_pitch);
  for (u32 piece = threadIdx.x; piece < piece_count; piece += kTile.threads()) to[piece] = pieces[piece];
}

}  // namespace reorder_inputs
}  // namespace kernlet::kernels
