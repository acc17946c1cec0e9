// The base of decoders whose scales are stored apart from the codes. The scales go from global memory straight to
// registers, a step ahead of their use.
#pragma once

#include "plugins/families/matmul/kernels/decoders/decoder.cuh"

namespace kernlet::kernels {

template <class Arch, class Format>
class SeparateScales : public DecoderBase<Arch, Format> {
 public:
  __device__ __forceinline__ SeparateScales(const MatmulArguments& args,
                                            const typename DecoderLayout<Format>::Tables& tables,
                                            typename DecoderLayout<Format>::Scratch& scratch)
      : DecoderBase<Arch, Format>(args, tables, scratch) {
    if (kIsSame<Format, Table4> && args.w.has(kNested)) nested_offset_ = __ldg(args.w.part<float>(kScaleOffset));
    // nvcc 13.0 applies members' own initializers only to the first row of a nested array.
    for (auto& [upper, lower] : fetched_) upper.other = lower.other = 1U << (Format::kCodeBits - 1);
  }

  __device__ __forceinline__ void fetch_scales(const ScaleRows& rows, int step) {
    const u32 last_run = static_cast<u32>(this->args_.columns - 1) / kRunLength;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      if (run == 1 && !this->args_.scale_per_run) break;
      const u32 own_run = min(static_cast<u32>(2 * (step * kKTilesPerStep + this->own_k_tile()) + run), last_run);
      u32 in_row =
          kIsOneOf<Format, Mxfp4, Table4, Map8> ? own_run : __umulhi(2 * own_run, this->args_.group_multiplier);
      ptx::keep_in_register(in_row);
      auto& [upper, lower] = fetched_[run];
      load(rows.first[0] + in_row, upper);
      load(rows.first[1] + in_row, lower);
      if (kIsGrouped && (this->args_.w.has(kZeroPoints) || this->args_.w.scale_dtype == F32::kDtype)) {
        load_rest_of_group(rows.first[0] + in_row, upper);
        load_rest_of_group(rows.first[1] + in_row, lower);
      }
    }
  }

 protected:
  struct Scale {
    float factor;
    float zero;  // The zero point, less the middle code.
  };

  // Publishes make(upper, lower) for both runs of the lane's k-tile. The arguments are its two rows' Scale.
  template <class Make>
  __device__ __forceinline__ void prepare_runs(const Make& make) {
    const auto gained = [&](int run, int half) {
      const Scale scale = scale_of(fetched_[run][half]);
      return Scale{this->gains.apply(scale.factor, half), scale.zero};
    };
    const auto first = make(gained(0, 0), gained(0, 1));
    ScaleVector<decltype(make(Scale{}, Scale{})), 2> runs = {{first, first}};
    if (this->args_.scale_per_run) runs.of[1] = make(gained(1, 0), gained(1, 1));
    this->publish(runs);
  }

 private:
  static constexpr bool kIsGrouped = kIsOneOf<Format, Grouped<2>, Grouped<3>, Grouped<4>, Grouped<8>>;

  // The raw bits of a scale. Converting them at once would stall on the loads. Each load has its own field, since two
  // that might write one register would wait for each other.
  struct Fetched {
    u32 scale;     // For a grouped format, only its upper 16 bits.
    u32 low_half;  // The lower 16 bits of a group's f32 scale, or the code of a nested scale.
    u32 other;     // A group's zero point, or the scale of a nested scale.
  };

  __device__ __forceinline__ void load(u32 index, Fetched& fetched) const {
    const Weights& w = this->args_.w;
    if constexpr (kIsOneOf<Format, Table4, Map8>) index >>= w.block_shift - 5;  // From runs of 2^5 values to blocks.
    if constexpr (kIsGrouped) {
      fetched.scale = ptx::ld_global_early(upper_half_of(index));
    } else if constexpr (kIsOneOf<Format, Mxfp4, Mxfp8>) {
      fetched.scale = ptx::ld_global_early(w.part<u8>(kScales) + index);
    } else if (kIsSame<Format, Table4> && w.has(kNested)) {
      fetched.low_half = ptx::ld_global_early(w.part<u8>(kScales) + index);
      fetched.other = ptx::ld_global_early(w.part<u32>(kScaleScales) + (index >> nested::kGroupShift));
    } else {
      fetched.scale = ptx::ld_global_early(w.part<u32>(kScales) + index);
    }
  }

  __device__ __forceinline__ void load_rest_of_group(u32 index, Fetched& fetched) const {
    const Weights& w = this->args_.w;
    if (w.has(kZeroPoints)) fetched.other = ptx::ld_global_early(w.part<u8>(kZeros) + index);
    if (w.scale_dtype == F32::kDtype) fetched.low_half = ptx::ld_global_early(upper_half_of(index) - 1);
  }

  [[nodiscard]] __device__ __forceinline__ const u16* upper_half_of(u32 index) const {
    const u32 bytes = this->args_.w.scale_dtype == F32::kDtype ? 4 : 2;
    return reinterpret_cast<const u16*>(this->args_.w.template part<u8>(kScales) + (bytes - 2) + u64{index} * bytes);
  }

  [[nodiscard]] __device__ __forceinline__ Scale scale_of(const Fetched& fetched) const {
    const Weights& w = this->args_.w;
    if constexpr (kIsGrouped) {
      const float wide = float_from_bits(__byte_perm(fetched.low_half, fetched.scale, 0x5410));
      return {w.scale_dtype == F16::kDtype ? F16{static_cast<u16>(fetched.scale)}.widen() : wide,
              difference_of(fetched.other, Format::kMiddle)};
    } else if constexpr (kIsOneOf<Format, Mxfp4, Mxfp8>) {
      return {E8m0::decode(fetched.scale), 0};
    } else if constexpr (kIsSame<Format, RowInt8>) {
      return {float_from_bits(fetched.scale) * (1 / RowInt8::kLargestCode), 0};
    } else {
      if (!kIsSame<Format, Table4> || !w.has(kNested)) return {float_from_bits(fetched.scale), 0};
      return {nested::decode(this->tables_.levels[fetched.low_half], float_from_bits(fetched.other), nested_offset_),
              0};
    }
  }

  Fetched fetched_[2][2] = {};  // Indexed by run and half.
  float nested_offset_ = 0;
};

}  // namespace kernlet::kernels
