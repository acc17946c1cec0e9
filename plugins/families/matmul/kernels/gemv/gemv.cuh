// Matmul for a few tokens, in one kernel for all the formats that are bytes times scales. It multiplies integers, and
// scales their exact sums in f32, so it serves f32 as well as 16-bit input. One launch can take several matrices, a
// gate, or experts by index.
//
// The tensor cores serve as each lane's own dot product. Lane (g, t) unpacks a whole run of rows g and g + 8, and its
// codes are its part of the A fragments of four mma. The B fragment is block-diagonal: columns 2t and 2t + 1 hold two
// digits of x for lane t's run, and zeros for the others. So the lane gets back the sums of its own run, whose scale it
// has.
//
// Without tensor cores, the lane makes the same sums with dp4a.
//
// A block takes a range of rows. The warps of a row group take the steps along K round-robin (sliced-K), and each has
// its own cp.async pipeline and its own digits of x. They meet only in the epilogue, to add their partial sums.
#pragma once

#include "plugins/families/matmul/kernels/gemv/digits.cuh"
#include "plugins/families/matmul/kernels/gemv/epilogue.cuh"
#include "plugins/families/matmul/kernels/gemv/unpack.cuh"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::kernels::matmul_gemv {

using Arguments = GemvArguments;

// Adds to the integer sums of both rows by two digits, in the order of a C fragment. `b` is zeros in the lanes that
// hold no column of B for their own run, and stays so.
template <class Arch>
__device__ __forceinline__ void multiply_half_run(const ByteRun (&rows)[2], const DigitRun& x, int half, int level,
                                                  uint4& b, float4& sums) {
  if constexpr (Arch::kMmaDepth > 0) {
    const u32 lane = threadIdx.x % kWarpSize;
    ptx::ld_shared_v4_if(b, &x.digits[2 * level + lane / 4 % 2][4 * half], lane / 8 == lane % 4);
    const auto a = [&](int word) -> uint4 {
      return {rows[0].codes.words[word], rows[1].codes.words[word], rows[0].codes.words[word + 1],
              rows[1].codes.words[word + 1]};
    };
    ptx::mma_int8<Arch, false>(sums, a(4 * half), b.x, b.y);
    ptx::mma_int8<Arch, false>(sums, a(4 * half + 2), b.z, b.w);
  } else {
    const auto dot = [&](int row, int digit, float sum) {
      const uint4 digits = reinterpret_cast<const uint4*>(x.digits[2 * level + digit])[half];
      const u32* codes = rows[row].codes.words + 4 * half;
      const u32 first = ptx::dp4a_u8_s8(codes[1], digits.y, ptx::dp4a_u8_s8(codes[0], digits.x, bits_of(sum)));
      return float_from_bits(ptx::dp4a_u8_s8(codes[3], digits.w, ptx::dp4a_u8_s8(codes[2], digits.z, first)));
    };
    sums = {dot(0, 0, sums.x), dot(0, 1, sums.y), dot(1, 0, sums.z), dot(1, 1, sums.w)};
  }
}

// Adds the products of a lane's run of both its rows with that run of one token.
template <class Arch, class Format>
__device__ __forceinline__ void multiply_run(const ByteRun (&rows)[2], const DigitRun& x, uint4 (&b)[2], float2& acc) {
  constexpr int kParts = ScaledByHalfRuns<Format> ? 2 : 1;
  float4 sums[kParts][2] = {};  // Of the low and of the high two digits.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int level = 0; level < 2; ++level) {
      multiply_half_run<Arch>(rows, x, half, level, b[level], sums[half % kParts][level]);
    }
  }

  float products[2];
#pragma unroll
  for (int i = 0; i < 2 * kParts; ++i) {
    const int part = i / 2;
    const ByteRun& row = rows[i % 2];
    const auto exact = [&](int level, int sum_of_x) {
      const float4& c = sums[part][level];
      const u32 both = bits_of(i % 2 == 0 ? c.x : c.z) + 256 * bits_of(i % 2 == 0 ? c.y : c.w);
      return static_cast<float>(static_cast<int>(both - row.zeros[part] * sum_of_x));
    };
    const float sum = fmaf(exact(0, x.sums[part].low), 0x1p-16F, exact(1, x.sums[part].high));
    float& product = products[i % 2];
    product = part == 0 ? sum * row.scales[0] : fmaf(sum, row.scales[1], product);
    if constexpr (kHasOffsets<Format>) product = fmaf(row.offsets[part], x.totals[part], product);
  }
  // Past the end of a row lie other bytes, whose scales may be NaN.
  if (Format::kRules.column_multiple == kStepColumns || x.scale != 0)
    acc = {fmaf(products[0], x.scale, acc.x), fmaf(products[1], x.scale, acc.y)};
}

// Multiplies a staged slab by each token's digits.
template <class Arch, class Format>
__device__ __forceinline__ void multiply_slab(const Arguments& args, const GemvWork& work, const u8* stage,
                                              const OwnRow (&rows)[2], const DigitRun* digits, float* partials,
                                              bool is_first) {
  // Every format has its own addresses for a lane. Hoisted out of the caller's loops, they would not fit the registers.
  const OwnLane lane = OwnLane::opaque();
  ByteRun runs[2][2];  // Indexed by run and half.
#pragma unroll
  for (int i = 0; i < 4; ++i)
    runs[i / 2][i % 2] = unpack_own<Format>(args, args.matrices[work.matrix].layout, stage, rows, lane, i % 2, i / 2);
  uint4 b[2][2] = {};
  const DigitRun* x = digits + lane.t;
  const DigitRun* const end = x + work.tokens * kStepRuns;
#pragma unroll 1
  do {
    float2 acc = {};
#pragma unroll
    for (int run = 0; run < 2; ++run) multiply_run<Arch, Format>(runs[run], x[4 * run], b[run], acc);
    add_to_partials(acc, is_first, partials);
    partials += args.k_slices * kMmaRows;
    x += kStepRuns;
  } while (x < end);
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  static_assert(kTile.stages == (Arch::kAsyncCopy ? 2 : 1), "without cp.async, the registers are the second stage");
  u8* shared = reinterpret_cast<u8*>(ptx::dynamic_shared());
  if (!args.weights_ready) ptx::griddep_wait<Arch>();
  const GemvWork work(args);
  if (work.tokens == 0) return;
  const GemvMatrix& w = args.matrices[work.matrix];
  const u32 lane = threadIdx.x % kWarpSize;
  const int warp = ptx::warp_index();
  const WarpRounds rounds(args, work, warp);
  const BlockPartials partials{args, reinterpret_cast<float*>(shared + args.partials_at)};
  u8* stage = shared + warp * args.warp_bytes;
  auto to_other_stage = static_cast<int>((kTile.stages - 1) * args.stage_bytes);
  const WarpInput<Arch> x{args, work, rounds, reinterpret_cast<uint4*>(stage + kTile.stages * args.stage_bytes),
                          reinterpret_cast<DigitRun*>(stage + args.digits_at)};

  // Prologue. x comes from the L2 cache, so it goes first unless the weights can be fetched before the PDL wait.
  SlabFetcher<Arch> fetcher(args, work, rounds);
  fetcher.load_next();
  if (!args.weights_ready) x.fetch(rounds.live);
#pragma unroll 1
  for (int i = 0; i < kTile.stages; ++i) fetcher.fetch_next(stage + i * to_other_stage);
  fetcher.load_next();
  if (rounds.live == 0) partials.clear(work, rounds);
  if (args.weights_ready) {
    ptx::griddep_wait<Arch>();
    x.fetch(rounds.live);
  }
  prefetch_biases(args, work);

  // Mainloop. The fetches run two slabs and one round ahead of it.
#pragma unroll 1
  for (u32 left = rounds.live; left != 0; left &= left - 1) {
    const SlabStep first = rounds.first_slab(left);
    const auto own_row = [&](int half) -> OwnRow {
      const auto codes = reinterpret_cast<u64>(first.codes_of(args, w.layout, w.halves[half], lane / 4));
      return {static_cast<u32>(codes) % 16, first.own_group(args, w.layout, w.halves[half]),
              WarpRounds::of(rounds.globals[half], left)};
    };
    OwnRow rows[] = {own_row(0), own_row(1)};
    for (OwnRow& row : rows) row.keep_in_registers();
    if (left == rounds.live) {
      if (args.weights_ready) ptx::cp_async_wait_group<Arch, 0>();
      ptx::cp_async_wait_group<Arch, 2>();
      __syncwarp();
    }
    x.convert(first.step, WarpRounds::of(rounds.weight, left));
    __syncwarp();
    x.fetch(left & (left - 1));
    ptx::cp_async_wait_group<Arch, 2>();
    __syncwarp();
#pragma unroll 1
    for (int slab = rounds.group; slab < work.slabs; slab += args.row_groups) {
      with_gemv_format(w.layout.format_index, [&]<class Own>(Own) {
        multiply_slab<Arch, Own>(args, work, stage, rows, x.digits, partials.of(slab, 0, rounds.slice),
                                 left == rounds.live);
      });
      __syncwarp();  // Every lane has read the stage before it is refilled.
      fetcher.fetch_next(stage);
      fetcher.load_next();
      stage += to_other_stage;
      to_other_stage = -to_other_stage;
      ptx::cp_async_wait_group<Arch, 1>();
      __syncwarp();
    }
  }
  finish_outputs(args, work, partials, __syncthreads_or(rounds.is_faulty) != 0);
}

}  // namespace kernlet::kernels::matmul_gemv
