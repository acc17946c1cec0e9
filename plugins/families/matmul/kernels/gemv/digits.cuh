// The block turns x into integers in shared memory, whatever its type.
//
// Each run is scaled by a power of two that takes its largest magnitude to between 2^29 and 2^30, so the rounding is at
// most 2^-30 of that. It is exact for an f32 within 2^6 of the largest, an f16 within 2^19, and a bf16 within 2^22.
#pragma once

#include "plugins/families/matmul/kernels/gemv/work.cuh"
#include "plugins/families/matmul/kernels/octets.cuh"

namespace kernlet::kernels {

// Word i of the result has byte i of each of the four words.
__device__ __forceinline__ uint4 transposed_bytes(const u32* words) {
  const u32 pairs[] = {__byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140),
                       __byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[0], pairs[1], 0x7632),
          __byte_perm(pairs[2], pairs[3], 0x5410), __byte_perm(pairs[2], pairs[3], 0x7632)};
}

// Four lanes convert a run. `weight` multiplies the values. NaN or infinity makes the scale NaN.
__device__ __forceinline__ void store_digits(const Octet& values, float weight, bool by_half_runs, DigitRun& run) {
  const u32 part = threadIdx.x % 4;
  u32 largest = 0;
#pragma unroll
  for (const float value : values.of) largest = max(largest, magnitude_bits(value));
  constexpr u32 kTopExponent = 29;
  const u32 exponent = max(ptx::shfl_reduce_max(largest, 4) >> 23, kTopExponent);
  const float factor = float_from_bits((2 * 127 + kTopExponent - exponent) << 23);

  // With 128 added to each of the low bytes, and taken off again without a borrow, every byte is a signed digit.
  u32 words[kOctet];
  u32 sum = 0;
  int high = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const auto integer = static_cast<u32>(__float2int_rn(values.of[i] * factor));
    words[i] = (integer + 0x808080) ^ 0x808080;
    sum += integer;
    high += static_cast<int>(integer + 0x8080) >> 16;
  }
  const uint4 first = transposed_bytes(words);
  const uint4 second = transposed_bytes(words + 4);
  const uint2 digits[] = {{first.x, second.x}, {first.y, second.y}, {first.z, second.z}, {first.w, second.w}};
#pragma unroll
  for (int digit = 0; digit < 4; ++digit) reinterpret_cast<uint2*>(run.digits[digit])[part] = digits[digit];

#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    if (distance == 2 && by_half_runs) break;
    sum += __shfl_xor_sync(ptx::kFullMask, sum, distance);
    high += __shfl_xor_sync(ptx::kFullMask, high, distance);
  }
  const auto low = static_cast<int>(sum - (static_cast<u32>(high) << 16));
  if (part % 2 == 0) {
    run.sums[part / 2] = {low, high};
    run.totals[part / 2] = fmaf(static_cast<float>(low), 0x1p-16F, static_cast<float>(high));
  }
  if (part == 1)
    run.scale = float_from_bits(exponent == 255 ? kNanBits : (exponent - kTopExponent + 16) << 23) * weight;
}

// A warp converts a step of a token at a time, and loads two at once. With `waits`, it makes the PDL wait just before
// its first load.
template <class Arch>
__device__ __forceinline__ void stage_digits(const GemvArguments& args, const GemvWork& work, int first_step, int steps,
                                             bool waits, u8* shared) {
  const u32 lane = threadIdx.x % kWarpSize;
  const u32 warps = blockDim.x / kWarpSize;
  const u32 units = work.tokens * steps;
  const bool by_half_runs = args.matrices[work.matrix].layout.by_half_runs;
  u32 first = ptx::warp_index();
#pragma unroll 1
  do {
    struct {
      const u8* from;
      u32 choice;
      u32 place;
      bool is_inside;
    } own[2];
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 unit = min(first + i * warps, units - 1);
      const u32 token = work.tokens == 1 ? 0 : unit / steps;
      const u32 step = unit - token * steps;
      const GemvWork::Position at = work.position_of(args, first_step + step);
      const u32 row = (args.x_repeats == 1 ? at.choice : at.choice / args.x_repeats) + token;
      const u32 column = at.step * kStepColumns + lane * kOctet;
      own[i] = {args.x + row * args.x_pitch + column * value_bytes(args.x_dtype), at.choice,
                token * args.token_pitch + (step * kStepRuns + lane / 8 + lane / 4 % 2 * 4) * u32{sizeof(DigitRun)},
                column < static_cast<u32>(args.columns) && first + i * warps < units};
    }
    if (waits) ptx::griddep_wait<Arch>();
    waits = false;
    const StoredOctet stored[] = {StoredOctet::load(own[0].from, args.x_dtype, own[0].is_inside),
                                  StoredOctet::load(own[1].from, args.x_dtype, own[1].is_inside)};
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      if (first + i * warps >= units) break;
      const float weight = args.routing != nullptr ? load_float(args.routing, args.routing_dtype, own[i].choice) : 1;
      store_digits(stored[i].widen(args.x_dtype), own[i].is_inside ? weight : 0, by_half_runs,
                   *reinterpret_cast<DigitRun*>(shared + own[i].place));
    }
    first += 2 * warps;
  } while (first < units);
}

}  // namespace kernlet::kernels
