// Matmul for a few tokens, in one kernel for all the formats that are bytes times scales. It multiplies integers, and
// scales their exact sums in f32, so it serves f32 as well as 16-bit input. One launch can take several matrices, a
// gate, or experts by index.
//
// The tensor cores serve as each lane's own dot product. Lane (g, t) unpacks a whole run of rows g and g + 8, and its
// codes are its part of the A fragments of four mma. The B fragment is block-diagonal: columns 2t and 2t + 1 hold two
// digits of x for lane t's run, and zeros for the others. So the lane gets back the sums of its own run, whose scale it
// has.
//
// A block takes a range of rows. Each slab has k_slices warps, which take its steps round-robin through their own
// cp.async pipelines. Where there are more slabs than that, the warps make several passes. Where the digits of x do not
// fit shared memory, a pass has several phases.
#pragma once

#include "plugins/families/matmul/kernels/gemv/digits.cuh"
#include "plugins/families/matmul/kernels/gemv/epilogue.cuh"
#include "plugins/families/matmul/kernels/gemv/unpack.cuh"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::kernels::matmul_gemv {

using Arguments = GemvArguments;

// Adds the products of a lane's run of both its rows with that run of one token. `b` is zeros in the lanes that hold no
// column of B for their own run, and stays so.
template <class Arch, class Format>
__device__ __forceinline__ void multiply_run(const ByteRun (&rows)[2], const DigitRun& x, uint4 (&b)[2], float2& acc) {
  constexpr int kParts = ScaledByHalfRuns<Format> ? 2 : 1;
  const u32 lane = threadIdx.x % kWarpSize;
  float4 sums[kParts][2] = {};  // Of the low and of the high two digits.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int level = 0; level < 2; ++level) {
      ptx::ld_shared_v4_if(b[level], &x.digits[2 * level + lane / 4 % 2][4 * half], lane / 8 == lane % 4);
      const auto a = [&](int word) -> uint4 {
        return {rows[0].codes.words[word], rows[1].codes.words[word], rows[0].codes.words[word + 1],
                rows[1].codes.words[word + 1]};
      };
      ptx::mma_int8<Arch, false>(sums[half % kParts][level], a(4 * half), b[level].x, b[level].y);
      ptx::mma_int8<Arch, false>(sums[half % kParts][level], a(4 * half + 2), b[level].z, b[level].w);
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

// A warp's two stages, and the fetches into them, which run two steps ahead of the mainloop.
struct Pipeline {
  u8* stage;  // The one to be multiplied next, and then refilled.
  int to_other;
  Fetched pending[2] = {};

  // Even a fetch of nothing makes a group, which keeps the count of cp_async_wait_group right.
  template <class Arch>
  __device__ __forceinline__ void commit(Fetched fetched) {
    ptx::cp_async_commit_group<Arch>();
    pending[0] = pending[1];
    pending[1] = fetched;
    stage += to_other;
    to_other = -to_other;
  }
};

// Multiplies steps until the phase ends at `end`, or until the fetcher must seek. It leaves the fetch after its last
// step to the caller. `x` is the next step's digits.
template <class Arch, class Format, int kTokens>
__device__ __forceinline__ void multiply_steps(const Arguments& args, const GemvWork& work, SlabFetcher<Arch>& fetcher,
                                               Pipeline& pipeline, const DigitRun*& x, const DigitRun* end,
                                               float2 (&acc)[kTokens]) {
  // Every format has its own addresses for a lane. Hoisted out of the caller's loops, they would not fit the registers.
  const OwnLane lane = OwnLane::opaque();
  const GemvLayout& w = args.matrices[work.matrix].layout;
  uint4 b[2] = {};
#pragma unroll 1
  while (true) {
    ptx::cp_async_wait_group<Arch, 1>();
    __syncwarp();
    // With one token a lane's two runs are unrolled, and share what they read.
    constexpr int kUnrolledRuns = kTokens == 1 ? 2 : 1;
#pragma unroll kUnrolledRuns
    for (u32 run = 0; run < 2; ++run) {
      const ByteRun rows[] = {unpack_own<Format>(args, w, pipeline.stage, pipeline.pending[0], lane, 0, run),
                              unpack_own<Format>(args, w, pipeline.stage, pipeline.pending[0], lane, 1, run)};
      const auto* own = reinterpret_cast<const u8*>(x + 4 * run + lane.t);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        if (token > 0 && token >= work.tokens) break;
        multiply_run<Arch, Format>(rows, *reinterpret_cast<const DigitRun*>(own + token * args.token_pitch), b,
                                   acc[token]);
      }
    }
    __syncwarp();  // Every lane has read the stage before it is refilled.
    x += args.k_slices * kStepRuns;
    if (x >= end || !fetcher.goes_on()) return;
    pipeline.commit<Arch>(fetcher.template fetch_on<Format>(pipeline.stage));
  }
}

template <class Arch, class Format, class T, MatmulTile kTile>
__device__ __forceinline__ void run(const Arguments& args) {
  u8* shared = reinterpret_cast<u8*>(ptx::dynamic_shared());
  auto* partials = reinterpret_cast<float*>(shared + args.partials_at);
  if (!args.weights_ready) ptx::griddep_wait<Arch>();
  const GemvWork work(args);
  if (work.tokens == 0) return;
  const int steps = work.experts * args.row_steps;
  const int warp = ptx::warp_index();
  const auto pass_slab = static_cast<int>(warp * args.slice_multiplier >> 16);
  const int slice = warp - pass_slab * args.k_slices;
  const int first_slab = pass_slab < args.pass_slabs ? pass_slab : work.slabs;

  // Prologue: fill the pipeline.
  SlabFetcher<Arch> fetcher(args, work, first_slab, slice);
  Pipeline pipeline{shared + args.stages_at + warp * 2 * args.stage_bytes, static_cast<int>(args.stage_bytes)};
#pragma unroll 1
  for (int i = 0; i < 2; ++i) pipeline.commit<Arch>(fetcher.fetch_next(pipeline.stage));
  if (args.weights_ready && steps == 0) ptx::griddep_wait<Arch>();

  // Mainloop. All warps make every pass and phase, since those have barriers.
#pragma unroll 1
  for (int pass = 0; pass < work.slabs; pass += args.pass_slabs) {
    const int slab = pass + first_slab;
    float2 acc[kTile.tokens] = {};
#pragma unroll 1
    for (int phase = 0; phase < steps; phase += args.phase_steps) {
      const int phase_steps = min(args.phase_steps, steps - phase);
      if (pass == 0 || steps > args.phase_steps) {
        if (pass + phase > 0) __syncthreads();  // The previous phase's digits have had their last use.
        stage_digits<Arch>(args, work, phase, phase_steps, args.weights_ready && pass + phase == 0, shared);
        __syncthreads();
      }
      const DigitRun* x = reinterpret_cast<const DigitRun*>(shared) + slice * kStepRuns;
      const DigitRun* end =
          reinterpret_cast<const DigitRun*>(shared) + (slab < work.slabs ? phase_steps * kStepRuns : 0);
#pragma unroll 1
      while (x < end) {
        with_gemv_format(args.matrices[work.matrix].layout.format_index, [&]<class Own>(Own) {
          multiply_steps<Arch, Own>(args, work, fetcher, pipeline, x, end, acc);
        });
        pipeline.commit<Arch>(fetcher.fetch_next(pipeline.stage));
      }
    }
    if (slab < work.slabs) store_partials(args, acc, work.tokens, slab, slice, partials);
  }
  __syncthreads();
  finish_outputs(args, work, partials);
}

}  // namespace kernlet::kernels::matmul_gemv
