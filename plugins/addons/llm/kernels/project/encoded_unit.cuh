// A thread's unit of x for encoded weights: two neighbouring runs of 16-bit integers, which dp2a multiplies by bytes.
#pragma once

#include "plugins/addons/llm/kernels/project/pipeline.cuh"
#include "plugins/addons/llm/kernels/project/products.cuh"
#include "plugins/addons/llm/kernels/quads.cuh"

namespace kernlet::kernels::project {

// Four lanes convert a run, which is scaled by a power of two that takes its largest magnitude to between 2^14 and
// 2^15 - 1. NaN or infinity makes the scale NaN.
__device__ __forceinline__ void store_integers(const Quad (&values)[2], bool is_inside, IntegerRun& run) {
  constexpr u32 kTopExponent = 14;
  constexpr u32 kHalfStep = 1 << (22 - kTopExponent);  // A magnitude that would round to 2^15 takes the next exponent.
  const u32 part = threadIdx.x % 4;
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < 2 * kQuad; ++i) largest = max(largest, magnitude_bits(values[i / kQuad].of[i % kQuad]));
  largest = ptx::shfl_reduce_max(largest, 4);
  const u32 exponent = max((largest + kHalfStep) >> 23, kTopExponent + 1);
  const float factor = float_from_bits((2 * 127 + kTopExponent - exponent) << 23);

  u32 pairs[kQuad];
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    // From 2^23 on floats are integers, so the low half of the bits is the rounded value.
    const auto rounded = [&](int j) { return bits_of(fmaf(values[i / 2].of[i % 2 * 2 + j], factor, 0x1.8p23F)); };
    pairs[i] = __byte_perm(rounded(0), rounded(1), 0x5410);
    sum = dp2a<false>(pairs[i], kEachByte, sum);
  }
  sum += __shfl_xor_sync(ptx::kFullMask, sum, 1);
  if (!is_inside) return;
  reinterpret_cast<uint4*>(run.pairs)[part] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  if (part % 2 == 0) run.sums[part / 2] = sum;
  if (part == 1) run.scale = float_from_bits(largest >= kInfinityBits ? kNanBits : (exponent - kTopExponent) << 23);
}

template <class Arch>
class EncodedUnit {
 public:
  // The block converts x in the window, where the first runs of all units come before their second ones. Only GPUs
  // that cannot overlap kernels may need several rounds.
  __device__ __forceinline__ void load(const Arguments& a, const float* x, u32 slot, u32 slot_unit, float routing,
                                       bool /*counts_squares*/, u8* shared) {
    const ProjectSchedule& schedule = a.schedule;
    auto* window = reinterpret_cast<IntegerRun*>(shared + schedule.window_at);
    const u32 unit = slot * schedule.slot_units + slot_unit;
    float squares = 0;
#pragma unroll 1
    for (u32 first = 0;; first += schedule.window_units) {
      const u32 units = min(schedule.units - first, schedule.window_units);
      convert(a, x, first * kEncodedUnitColumns, units, window, squares);
      store_squares(a, squares, shared);
      __syncthreads();
      if (first == 0 || unit >= first) {
        runs_[0] = window[min(unit - first, units - 1)];
        runs_[1] = window[min(unit - first, units - 1) + units];
        for (IntegerRun& run : runs_) run.scale *= routing;
      }
      if (Arch::kBulkCopy || first + units == schedule.units) return;
      __syncthreads();
    }
  }

  // Calls `for_rows(offset, product)`. `product` takes the address of a row plus that offset.
  template <class ForRows>
  __device__ __forceinline__ void multiply(const Arguments& /*a*/, int type, u32 unit, const ForRows& for_rows) {
    with_listed_format(ProjectedFormats{}, type, [&]<class Format>(Format) {
      if constexpr (kIsSame<Format, gguf::Mxfp4>) interleave_halves(runs_);
      for_rows(unit / Span<Format>::kUnits * Span<Format>::kBytes,
               [&](const u8* at) { return product_of(Span<Format>::of(at, unit), runs_); });
    });
  }

 private:
  // A thread has four octets in flight: all of x, or two of x and two of the norm's weight.
  static __device__ __forceinline__ void convert(const Arguments& a, const float* x, u32 first_column, u32 units,
                                                 IntegerRun* window, float& squares) {
    constexpr u32 kInFlight = 4;
    constexpr u32 kUnitOctets = kEncodedUnitColumns / 8;
    const bool has_norm = a.norm_weight.exists();
    const u32 batch = has_norm ? kInFlight / 2 : kInFlight;
    const u32 end = units * kUnitOctets;
    const u32 lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (u32 first = threadIdx.x; first - lane < end; first += batch * blockDim.x) {
      Quad octets[kInFlight][2];
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        const u32 octet = first + (i < batch ? i : i - kInFlight / 2) * blockDim.x;
        const float* row = i < batch ? x : reinterpret_cast<const float*>(a.norm_weight.data);
        const Quad* from = reinterpret_cast<const Quad*>(row + first_column) + 2 * octet;
        for (int half = 0; half < 2; ++half) octets[i][half] = octet < end ? from[half] : Quad{};
      }
      if (has_norm) {
#pragma unroll
        for (u32 i = 0; i < kInFlight * kQuad; ++i) {
          float& value = octets[i / 8][i / kQuad % 2].of[i % kQuad];
          squares = fmaf(value, value, squares);
          value *= octets[i / 8 + kInFlight / 2][i / kQuad % 2].of[i % kQuad];
        }
      }
#pragma unroll
      for (u32 i = 0; i < kInFlight; ++i) {
        const u32 octet = first + i * blockDim.x;
        if (i >= batch || octet - lane >= end) break;
        store_integers(octets[i], octet < end, window[octet / kUnitOctets + octet / 4 % 2 * units]);
      }
    }
  }

  IntegerUnit runs_;
};

}  // namespace kernlet::kernels::project
