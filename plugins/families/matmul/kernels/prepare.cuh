// Small kernels that run before a matmul.
#pragma once

#include "core/formats/poison.hpp"
#include "core/formats/selection.hpp"
#include "plugins/families/matmul/kernels/arguments.hpp"
#include "plugins/families/matmul/kernels/octets.cuh"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// Turns the experts' counts into tiles of tokens, in one block. If the counts are faulty, every tile is empty and y is
// NaN.
namespace list_tiles {

using Arguments = ListArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  ptx::griddep_wait<Arch>();

  // Prefix sums over the experts give each its first token and its first entry of the list.
  u64 tokens_before = 0;
  u64 tiles_before = 0;
  bool is_faulty = false;
  const auto list = [&](bool lists_short_tiles) {
    tokens_before = 0;
#pragma unroll 1
    for (int first = 0; first < args.experts; first += kTile.threads()) {
      const int expert = first + threadIdx.x;
      i64 count = expert < args.experts ? load_index(args.counts, args.wide_counts, expert) : 0;
      if (count < 0 || count > args.all_tokens) {
        report_fault(args.report, Report::kBadCounts, expert);
        is_faulty = true;
        count = 0;
      }
      const i64 token =
          static_cast<i64>(ptx::block_exclusive_sum<kTile.warps, u64>(count, tokens_before)) - args.first_token;
      auto begin = static_cast<int>(lesser(greater<i64>(token, 0), args.tokens));
      auto end = static_cast<int>(lesser(greater<i64>(token + count, 0), args.tokens));
      const int rest = (end - begin) % args.tile_tokens;
      (lists_short_tiles ? begin : end) = end - (rest <= args.short_tokens ? rest : 0);
      const int tiles = divide_up(end - begin, args.tile_tokens);
      const u64 tile = ptx::block_exclusive_sum<kTile.warps, u64>(tiles, tiles_before);
      for (int i = 0, own = begin; i < tiles; ++i, own += args.tile_tokens)
        args.list[tile + i] = {own, min(end - own, args.tile_tokens), expert};
    }
  };
  list(false);
  if (args.short_tokens > 0) list(true);

  // The counts must add up to the tokens.
  const auto all = static_cast<u64>(args.all_tokens);
  if (tokens_before > all || (tokens_before < all && !args.may_fall_short)) {
    if (threadIdx.x == 0) report_fault(args.report, Report::kBadCounts, args.experts - 1);
    is_faulty = true;
  }
  if (__syncthreads_or(is_faulty) != 0) {
    tiles_before = 0;
#pragma unroll 1
    for (i64 token = ptx::warp_index(); token < args.tokens; token += kTile.warps) {
#pragma unroll 1
      for (i64 row = ptx::lane_index(); row < args.rows; row += kWarpSize)
        store_poison(args.y, args.y_dtype, token * args.y_stride + row);
    }
  }

  // Clear the unused entries.
  for (i64 tile = tiles_before + threadIdx.x; tile < args.capacity; tile += kTile.threads()) args.list[tile] = {};
}

}  // namespace list_tiles

// Copies a matrix to rows that start at multiples of 16 bytes, as cp.async and TMA need. A thread copies one chunk.
namespace align_rows {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const i64 byte = (i64{blockIdx.x} * kTile.threads() + threadIdx.x) * 16;
  const i64 row = byte / args.to_pitch;
  if (row >= args.rows) return;
  const i64 along = byte - row * args.to_pitch;
  *reinterpret_cast<uint4*>(args.to + byte) =
      ptx::load_bytes(args.from + row * args.from_pitch + along,
                      static_cast<int>(lesser<i64>(args.columns * args.value_bytes - along, 16)));
}

}  // namespace align_rows

// Rounds a matrix of f32 to bf16, in aligned rows. A finite value stays finite. A thread writes one chunk.
namespace round_rows {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  constexpr float kLargestBf16 = 0x1.fep127F;
  ptx::griddep_wait<Arch>();
  const i64 byte = (i64{blockIdx.x} * kTile.threads() + threadIdx.x) * 16;
  const i64 row = byte / args.to_pitch;
  if (row >= args.rows) return;
  const i64 column = (byte - row * args.to_pitch) / 2;
  Octet values = load_octet(args.from + row * args.from_pitch, F32::kDtype, column, args.columns - column);
#pragma unroll
  for (float& value : values.of) value = is_finite(value) ? greater(lesser(value, kLargestBf16), -kLargestBf16) : value;
  *reinterpret_cast<uint4*>(args.to + byte) = narrow_octet<Arch, Bf16>(values);
}

}  // namespace round_rows

// Puts the 16-bit columns of x in the order that the weights are stored in, a row for each block. If the order is no
// permutation, some column stays NaN.
namespace reorder_inputs {

using Arguments = CopyArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  extern __shared__ __align__(128) u8 shared_bytes[];
  auto* chunks = reinterpret_cast<uint4*>(shared_bytes);
  const auto columns = static_cast<u32>(args.columns);
  const auto chunk_count = static_cast<u32>(args.to_pitch / 16);

  // Fill the row in shared memory with NaN.
  for (u32 chunk = threadIdx.x; chunk < chunk_count; chunk += kTile.threads()) chunks[chunk] = {~0U, ~0U, ~0U, ~0U};
  ptx::griddep_wait<Arch>();
  __syncthreads();

  // Scatter the columns into it.
  const auto* from = reinterpret_cast<const u16*>(args.from + blockIdx.x * args.from_pitch);
  u32 first_fault = columns;
#pragma unroll 4
  for (u32 column = threadIdx.x; column < columns; column += kTile.threads()) {
    const u32 position = args.order[column];
    const u16 value = from[column];
    if (position < columns) {
      reinterpret_cast<u16*>(shared_bytes)[position] = value;
    } else {
      first_fault = min(first_fault, column);
    }
  }
  if (first_fault < columns && blockIdx.x == 0) report_fault(args.report, Report::kBadOrder, first_fault);
  __syncthreads();

  // Store it in whole chunks.
  auto* to = reinterpret_cast<uint4*>(args.to + blockIdx.x * args.to_pitch);
  for (u32 chunk = threadIdx.x; chunk < chunk_count; chunk += kTile.threads()) to[chunk] = chunks[chunk];
}

}  // namespace reorder_inputs
}  // namespace kernlet::kernels
