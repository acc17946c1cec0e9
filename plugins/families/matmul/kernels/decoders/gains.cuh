// On a GPU without bf16, weights of any magnitude must be decoded to f16. So each of a lane's two rows has a gain, a
// power of two that takes its largest scale so far into a range where the weights neither overflow nor lose bits. The
// gain only falls along K, as an online softmax's does. The decoder lets it notice every scale.
#pragma once

#include "plugins/families/matmul/kernels/decoders/layout.hpp"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <class Arch, class Format>
class RowGains {
  // A scale's limit leaves room for its levels: up to 448 in most formats. A new gain also leaves room to grow.
  static constexpr int kLimitExponent = kIsSame<Format, Fp8E5m2> ? 0 : (kIsSame<Format, PlainBf16> ? 15 : 7);
  static constexpr int kNewExponent = kLimitExponent - 4;

 public:
  __device__ __forceinline__ float apply(float scale, int half) {
    if constexpr (Arch::kBf16) return scale;
    notice(scale, half);
    return scale * gains_[half];
  }
  __device__ __forceinline__ void notice(float scale, int half) {
    largest_[half] = fmaxf(largest_[half], fabsf(scale));
  }
  [[nodiscard]] __device__ __forceinline__ float of_half(int half) const { return gains_[half]; }

  // The gain of any row of the slab. The whole warp must ask.
  [[nodiscard]] __device__ __forceinline__ float of_row(int row) const {
    const float upper = __shfl_sync(ptx::kFullMask, gains_[0], row % 8 * 4);
    const float lower = __shfl_sync(ptx::kFullMask, gains_[1], row % 8 * 4);
    return row < 8 ? upper : lower;
  }

  // Whether all of the warp's scales were within the limit.
  [[nodiscard]] __device__ __forceinline__ bool are_right() const {
    const bool fits = fmaxf(largest_[0] * gains_[0], largest_[1] * gains_[1]) < 1 << kLimitExponent;
    return __all_sync(ptx::kFullMask, fits ? 1 : 0) != 0;
  }

  // Suits the gains to those scales, and returns the factors by which they changed.
  __device__ __forceinline__ float2 lower() {
    const float2 before = inverses();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto exponent = static_cast<int>(ptx::shfl_reduce_max(bits_of(largest_[half]), 4) >> 23);
      gains_[half] = fminf(gains_[half], float_from_bits(min(max(2 * 127 + kNewExponent - exponent, 1), 253) << 23));
    }
    return {gains_[0] * before.x, gains_[1] * before.y};
  }

  [[nodiscard]] __device__ __forceinline__ float2 inverses() const {
    const auto inverse = [&](int half) { return float_from_bits((2 * 127 << 23) - bits_of(gains_[half])); };
    return {inverse(0), inverse(1)};
  }

 private:
  float gains_[2] = {0x1p126F, 0x1p126F};
  float largest_[2] = {};
};

}  // namespace kernlet::kernels
