// For the formats whose scales are a part of their own. Those go straight to registers, a step ahead of their use.
#pragma once

#include "plugins/kernels/matmul/decoders/decoder.cuh"

namespace kernlet::kernels {

template <class Format>
class SeparateScales : public DecoderBase<Format> {
 public:
  __device__ __forceinline__ SeparateScales(const MatmulArguments& a,
                                            const typename DecoderLayout<Format>::Tables& tables,
                                            typename DecoderLayout<Format>::Decoded& decoded)
      : DecoderBase<Format>(a, tables, decoded) {
    if (kIsSame<Format, Table4> && a.w.has(kNested)) nested_offset_ = __ldg(a.w.part<float>(kScaleOffset));
  }

  __device__ __forceinline__ void fetch_scales(const OwnRows& rows, int step) {
    const u32 last_run = static_cast<u32>(this->a_.columns - 1) / kRunLength;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      if (run == 1 && !this->a_.scale_per_run) break;
      const u32 own_run = min(2 * (step * kStepBoxes + this->own_box()) + run, last_run);
#pragma unroll
      for (int half = 0; half < 2; ++half) fetched_[run][half] = load(rows.first[half], own_run);
    }
  }

 protected:
  struct Scale {
    float factor;
    float zero;  // Less the middle code.
  };

  // `make` gets the upper and lower row's scale.
  template <class Make>
  __device__ __forceinline__ void prepare_runs(const Make& make) const {
    const auto first = make(scale_of(fetched_[0][0]), scale_of(fetched_[0][1]));
    BoxScales<decltype(make(Scale{}, Scale{})), 2> runs = {{first, first}};
    if (this->a_.scale_per_run) runs.of[1] = make(scale_of(fetched_[1][0]), scale_of(fetched_[1][1]));
    this->publish(runs);
  }

 private:
  static constexpr bool kIsGrouped = kIsOneOf<Format, Grouped<4>, Grouped<8>>;

  // As they are stored, so that nothing waits for the loads.
  struct Fetched {
    u32 scale;
    u32 other = 0;
    u32 low_half = 0;  // Of a group's scale in f32. Two loads that might write one register would wait for each other.
  };

  [[nodiscard]] __device__ __forceinline__ Fetched load(u32 first, u32 run) const {
    const Weights& w = this->a_.w;
    const auto float_at = [&](Part role, u32 index) { return ptx::load_early(w.part<u32>(role) + index); };
    if constexpr (kIsSame<Format, Mxfp4>) {
      return {ptx::load_early(w.part<u8>(kScales) + (first + run)), 0};
    } else if constexpr (kIsOneOf<Format, Table4, Map8>) {
      const u32 block = (first + run) >> (w.block_shift - 5);
      if (!kIsSame<Format, Table4> || !w.has(kNested)) return {float_at(kScales, block), 0};
      return {ptx::load_early(w.part<u8>(kScales) + block), float_at(kScaleScales, block >> nested::kGroupShift)};
    } else if constexpr (const u32 index = first + __umulhi(2 * run, this->a_.group_multiplier); kIsGrouped) {
      const bool is_wide = w.scale_dtype == F32::kDtype;
      const u16* scale = w.part<u16>(kScales) + (is_wide ? 2 * index + 1 : index);
      return {ptx::load_early(scale),
              w.has(kZeroPoints) ? ptx::load_early(w.part<u8>(kZeros) + index) : u32{Format::kMiddle},
              is_wide ? ptx::load_early(scale - 1) : 0};
    } else {
      return {float_at(kScales, index), 0};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Scale scale_of(const Fetched& fetched) const {
    const Weights& w = this->a_.w;
    if constexpr (kIsGrouped) {
      const float wide = float_from_bits(__byte_perm(fetched.low_half, fetched.scale, 0x5410));
      return {w.scale_dtype == F16::kDtype ? F16{static_cast<u16>(fetched.scale)}.widen() : wide,
              difference_of(fetched.other, Format::kMiddle)};
    } else if constexpr (kIsSame<Format, Mxfp4>) {
      return {Mxfp4::scale_of(fetched.scale), 0};
    } else if constexpr (kIsSame<Format, RowInt8>) {
      return {float_from_bits(fetched.scale) * (1 / RowInt8::kLargestCode), 0};
    } else {
      if (!kIsSame<Format, Table4> || !w.has(kNested)) return {float_from_bits(fetched.scale), 0};
      return {nested::decode(this->tables_.levels[fetched.scale], float_from_bits(fetched.other), nested_offset_), 0};
    }
  }

  Fetched fetched_[2][2] = {};  // By run and half.
  float nested_offset_ = 0;
};

}  // namespace kernlet::kernels
