// The decoder for 8-bit formats. It multiplies in f32, since their scales may be far below f16's range.
#pragma once

#include "plugins/families/matmul/kernels/decoders/separate_scales.cuh"

namespace kernlet::kernels {

template <class Arch, class Format, class T>
  requires(Format::kCodeBits == 8)
class Decoder<Arch, Format, T> : public SeparateScales<Arch, Format> {
  using Base = SeparateScales<Arch, Format>;
  static constexpr bool kHasZeros = kIsSame<Format, Grouped<8>>;
  using RunScales = ScaleVector<float, kHasZeros ? 4 : 2>;  // The scales of both rows, and then their zero points.

 public:
  using Base::Base;

  __device__ __forceinline__ void prepare(const typename Base::Step& /*packed*/, int /*step*/) {
    this->prepare_runs([](const auto& upper, const auto& lower) {
      if constexpr (kHasZeros) {
        return RunScales{{upper.factor, lower.factor, upper.zero, lower.zero}};
      } else {
        return RunScales{{upper.factor, lower.factor}};
      }
    });
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile,
                                         WeightFragments& weights) const {
    const auto runs = this->template scales_of<ScaleVector<RunScales, 2>>(k_tile);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float factor = runs.of[run].of[half];
        const float zero = kHasZeros ? runs.of[run].of[kHasZeros ? 2 + half : 0] : 0.0F;
#pragma unroll
        for (int p = 4 * run; p < 4 * run + 4; ++p) {
          const float2 levels = levels_of(this->own_bytes(packed.own_row(half) + k_tile * kKTileColumns + 8 * p), zero);
          weights.pairs[half][p] = ptx::cvt_rn_x2<Arch, T>(levels.x * factor, levels.y * factor);
        }
      }
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float2 levels_of(u32 bytes, float zero) const {
    if constexpr (kIsSame<Format, Map8>) {
      return {this->tables_.levels[bytes & 255], this->tables_.levels[bytes >> 8]};
    } else if constexpr (kIsOneOf<Format, Fp8E4m3, Fp8E5m2, Mxfp8>) {
      const u32 pair = ptx::cvt_f16x2_fp8x2<Arch, kIsSame<Format, Fp8E5m2>>(bytes);
      return {F16{static_cast<u16>(pair)}.widen(), F16{static_cast<u16>(pair >> 16)}.widen()};
    } else {
      // A byte in the mantissa of 2^23 is added to it. Signed bytes are first biased by 128.
      if (kIsSame<Format, RowInt8>) bytes ^= 0x8080;
      const float base = 0x1p23F + 128 + zero;
      return {float_from_bits(__byte_perm(bytes, bits_of(0x1p23F), 0x7440)) - base,
              float_from_bits(__byte_perm(bytes, bits_of(0x1p23F), 0x7441)) - base};
    }
  }
};

}  // namespace kernlet::kernels
