// The kernels that lie between a layer's products. operations.hpp says what each computes. Each starts with the PDL
// wait.
#pragma once

#include "core/formats/selection.hpp"
#include "plugins/families/matmul/kernels/octets.cuh"
#include "plugins/families/matmul/kernels/routing_arguments.hpp"
#include "plugins/families/matmul/kernels/tile.hpp"
#include "plugins/kernels/ptx/warp.cuh"
#include "plugins/kernels/report.cuh"

namespace kernlet::kernels {

// A counting sort without atomics. Block e places the choices of expert e, and block 0 also those that have none. Each
// warp takes a stretch of the choices.
namespace sort_choices {

using Arguments = SortArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  ptx::griddep_wait<Arch>();
  const auto own = static_cast<int>(blockIdx.x);
  const int lane = ptx::lane_index();
  const int stretch = round_up(divide_up(args.choices, kTile.warps), kWarpSize);
  const int begin = ptx::warp_index() * stretch;
  const int end = min(begin + stretch, args.choices);
  const auto expert_of = [&](int choice) {
    return choice < end ? expert_at(args.indices, args.wide_indices, choice, args.experts) : args.experts;
  };

  // Count the choices of lower experts in the high word, and those of this one in the low word.
  u64 counted = 0;
#pragma unroll 4
  for (int choice = begin + lane; choice < end; choice += kWarpSize) {
    const int expert = expert_of(choice);
    counted += expert == own ? 1 : (expert >= 0 && expert < own ? u64{1} << 32 : 0);
  }
  u64 total = 0;
  const u64 before = ptx::block_exclusive_sum<kTile.warps>(counted, total);
  if (threadIdx.x == 0) args.counts[own] = static_cast<int>(total & ~0U);

  // Place them, in their order.
  int place = static_cast<int>(total >> 32) + __shfl_sync(ptx::kFullMask, static_cast<int>(before & ~0U), 0);
#pragma unroll 2
  for (int first = begin; first < end; first += kWarpSize) {
    const int expert = expert_of(first + lane);
    const u32 lanes = __ballot_sync(ptx::kFullMask, expert == own);
    if (expert == own) args.places[first + lane] = place + ptx::rank_among(lanes);
    place += __popc(lanes);
    if (expert >= 0 || own != 0) continue;
    args.places[first + lane] = expert;
    if (expert == kBadExpert) report_fault(args.report, Report::kBadIndex, args.first_choice + first + lane);
  }
}

}  // namespace sort_choices

// The octet of a thread. A layer's batches keep their number far below 2^32.
struct OwnOctet {
  i64 row;
  i64 column;
  i64 count;  // The columns from there on.

  __device__ __forceinline__ OwnOctet(const RowArguments& args, int threads) {
    const u32 index = blockIdx.x * threads + threadIdx.x;
    const auto row_octets = static_cast<u32>(divide_up<u64>(args.columns, kOctet));
    row = index / row_octets;
    column = index % row_octets * i64{kOctet};
    count = args.columns - column;
  }

  [[nodiscard]] __device__ __forceinline__ Octet load(const MatrixView& from, i64 at_row) const {
    return load_octet(from.data, from.dtype, at_row * from.stride + column, count);
  }
  template <class Arch>
  __device__ __forceinline__ void store(const MatrixView& to, i64 at_row, const Octet& values) const {
    store_octet<Arch>(to.data, to.dtype, at_row * to.stride + column, count, values);
  }
};

namespace spread_rows {

using Arguments = RowArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const OwnOctet own(args, kTile.threads());
  ptx::griddep_wait<Arch>();
  if (own.row >= args.rows) return;
  const Octet values = own.load(args.from, own.row);
#pragma unroll 1
  for (int slot = 0; slot < args.slots; ++slot) {
    if (const int place = args.places[own.row * args.slots + slot]; place >= 0) own.store<Arch>(args.to, place, values);
  }
}

}  // namespace spread_rows

namespace apply_gate {

using Arguments = RowArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const OwnOctet own(args, kTile.threads());
  ptx::griddep_wait<Arch>();
  if (own.row >= args.rows) return;
  const bool in_turns = args.up.data == nullptr;
  const i64 first = own.row * args.from.stride + (in_turns ? 2 : 1) * own.column;
  const Octet octets[] = {load_octet(args.from.data, args.from.dtype, first, (in_turns ? 2 : 1) * own.count),
                          load_octet(in_turns ? args.from.data : args.up.data, args.from.dtype,
                                     in_turns ? first + kOctet : own.row * args.up.stride + own.column,
                                     in_turns ? 2 * own.count - kOctet : own.count)};
  Octet values;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const auto input = [&](int part) { return in_turns ? octets[i / 4].of[i % 4 * 2 + part] : octets[part].of[i]; };
    values.of[i] = args.gate.of(input(0), input(1));
  }
  own.store<Arch>(args.to, own.row, values);
}

}  // namespace apply_gate

namespace combine_rows {

using Arguments = RowArguments;

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  const OwnOctet own(args, kTile.threads());
  ptx::griddep_wait<Arch>();
  if (own.row >= args.rows) return;
  // The loop below waits for one row at a time.
#pragma unroll 8
  for (int slot = 0; slot < args.slots; ++slot) {
    const i64 first = max(args.places[own.row * args.slots + slot], 0) * args.from.stride + own.column;
    ptx::prefetch_l1(static_cast<const u8*>(args.from.data) + first * value_bytes(args.from.dtype));
  }
  Octet sums = {};
#pragma unroll 1
  for (i64 choice = own.row * args.slots; choice < (own.row + 1) * args.slots; ++choice) {
    const int place = args.places[choice];
    if (place == kNoExpert) continue;
    const float weight = args.routing != nullptr ? load_float(args.routing, args.routing_dtype, choice) : 1;
    const Octet values = own.load(args.from, max(place, 0));
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      sums.of[i] = fmaf(values.of[i], place == kBadExpert ? float_from_bits(kNanBits) : weight, sums.of[i]);
  }
  own.store<Arch>(args.to, own.row, sums);
}

}  // namespace combine_rows
}  // namespace kernlet::kernels
