// A warp copies its step of x to shared memory, and turns it into integers there, whatever its type.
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
#pragma unroll
  for (int i = 0; i < kOctet; ++i) words[i] = static_cast<u32>(__float2int_rn(values.of[i] * factor)) + 0x808080;
  const uint4 first = transposed_bytes(words);
  const uint4 second = transposed_bytes(words + 4);
  const uint2 biased[] = {{first.x, second.x}, {first.y, second.y}, {first.z, second.z}, {first.w, second.w}};
  int sums[4];
#pragma unroll
  for (int digit = 0; digit < 4; ++digit) {
    const u32 bias = digit < 3 ? 128 * kEachByte : 0;
    const int2 digits{static_cast<int>(biased[digit].x ^ bias), static_cast<int>(biased[digit].y ^ bias)};
    reinterpret_cast<int2*>(run.digits[digit])[part] = digits;
    sums[digit] = __dp4a(digits.x, int{kEachByte}, __dp4a(digits.y, int{kEachByte}, 0));
  }

  int low = sums[0] + 256 * sums[1];
  int high = sums[2] + 256 * sums[3];
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    if (distance == 2 && by_half_runs) break;
    low += __shfl_xor_sync(ptx::kFullMask, low, distance);
    high += __shfl_xor_sync(ptx::kFullMask, high, distance);
  }
  if (part % 2 == 0) {
    run.sums[part / 2] = {low, high};
    run.totals[part / 2] = fmaf(static_cast<float>(low), 0x1p-16F, static_cast<float>(high));
  }
  if (part == 1)
    run.scale = float_from_bits(exponent == 255 ? kNanBits : (exponent - kTopExponent + 16) << 23) * weight;
}

// The input of one warp. `stored` has a step of each token, with zeros past the end of the row.
template <class Arch>
struct WarpInput {
  const GemvArguments& args;
  const GemvWork& work;
  const WarpRounds& rounds;
  uint4* stored;
  DigitRun* digits;

  // Starts to copy the step of the first of these rounds, as a group of its own.
  __device__ __forceinline__ void fetch(u32 rounds_left) const {
    if (rounds_left != 0) {
      const int lane = ptx::lane_index();
      const int size = value_bytes(args.x_dtype);
      const int byte = WarpRounds::of(rounds.step, rounds_left) * kStepColumns * size + 16 * lane;
      const u8* from = args.x + WarpRounds::of(rounds.x_row, rounds_left) * args.x_pitch + byte;
      uint4* to = stored + lane;
#pragma unroll 1
      for (int token = 0; token < work.tokens; ++token, from += args.x_pitch, to += token_chunks()) {
        ptx::cp_async_ca_16<Arch>(to, from, byte < args.columns * size);
        if (size == 4)
          ptx::cp_async_ca_16<Arch>(to + kWarpSize, from + 16 * kWarpSize, byte + 16 * kWarpSize < args.columns * size);
      }
    }
    ptx::cp_async_commit_group<Arch>();
  }

  // Converts that step once it has arrived.
  __device__ __forceinline__ void convert(int step, float weight) const {
    const int lane = ptx::lane_index();
    const bool is_inside = step * kStepColumns + lane * kOctet < args.columns;
    const int lane_chunks = token_chunks() / kWarpSize;
    const uint4* from = stored + lane * lane_chunks;
#pragma unroll 1
    for (int token = 0; token < work.tokens; ++token, from += token_chunks()) {
      store_digits(StoredOctet{{from[0], from[lane_chunks - 1]}}.widen(args.x_dtype), is_inside ? weight : 0,
                   args.matrices[work.matrix].layout.by_half_runs,
                   digits[token * kStepRuns + lane / 8 + lane / 4 % 2 * 4]);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int token_chunks() const {
    return kStepColumns / 16 * value_bytes(args.x_dtype);
  }
};

}  // namespace kernlet::kernels
