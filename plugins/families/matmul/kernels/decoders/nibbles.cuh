// Decoders for grouped integers of 2 to 4 bits, NF4, FP4, MXFP4 and NVFP4.
#pragma once

#include "plugins/families/matmul/kernels/decoders/pair_table.cuh"
#include "plugins/families/matmul/kernels/decoders/separate_scales.cuh"

namespace kernlet::kernels {

// The zero point is subtracted exactly, before the scale.
template <class Arch, int kBits, class T>
  requires(kBits <= 4)
class Decoder<Arch, Grouped<kBits>, T> : public SeparateScales<Arch, Grouped<kBits>> {
  using Format = Grouped<kBits>;
  using Base = SeparateScales<Arch, Format>;
  using typename Base::Step;

 public:
  using Base::Base;

  __device__ __forceinline__ void prepare(const Step& /*packed*/, int /*step*/) {
    this->prepare_runs([](const auto& upper, const auto& lower) {
      constexpr float kZeroTerm = ptx::kMagicValue<T> + Format::kLargestCode - Format::kMiddle;
      return RunScales{ptx::cvt_rn_x2<Arch, T>(upper.factor, lower.factor),
                       ptx::cvt_rn_x2<Arch, T>(kZeroTerm - upper.zero, kZeroTerm - lower.zero)};
    });
  }

  __device__ __forceinline__ void decode(const Step& packed, int k_tile, WeightFragments& weights) const {
    read_codes(packed, k_tile, weights);
    const auto runs = this->template scales_of<ScaleVector<RunScales, 2>>(k_tile);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto [scales, zero_terms] = runs.of[run];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2;
        u32& pair = weights.pairs[half][4 * run + i / 2];
        pair = ptx::mul_x2<T>(
            ptx::dequant_minus_zero<T, Format::kLargestCode>(pair, ptx::broadcast_half(zero_terms, half)),
            ptx::broadcast_half(scales, half));
      }
    }
  }

 private:
  struct RunScales {
    u32 scales;      // The upper and the lower row's.
    u32 zero_terms;  // The same for dequant_minus_zero.
  };

  // Leaves each pair's codes in the low bits of its halves.
  static __device__ __forceinline__ void read_codes(const Step& packed, int k_tile, WeightFragments& weights) {
    const int lane = ptx::lane_index();
    if constexpr (kBits == 4) {  // A run is stored in fragment order, so word t is lane t's.
      const uint4 loaded = ptx::ldmatrix_x4(packed.chunk(lane % kMmaRows, 2 * k_tile + lane / kMmaRows));
      const u32 words[2][2] = {{loaded.x, loaded.y}, {loaded.z, loaded.w}};
#pragma unroll
      for (int i = 0; i < 16; ++i) weights.pairs[i % 2][i / 2] = words[i / 8][i % 2] >> (i / 2 % 4 * 4);
    } else {  // The codes are a stream of bits. Shifted to the lane's first, its pairs start kBits bytes apart.
      constexpr int kWords = 2 * kBits;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2* words = reinterpret_cast<const uint2*>(packed.own_row(half)) + k_tile * kBits;
        const auto word = [&](int i) { return i % 2 == 0 ? words[i / 2].x : words[i / 2].y; };
#pragma unroll
        for (int p = 0; p < kKTileColumns / 8; ++p) {
          const int index = p * kBits / 4;
          const auto from_code = [&](int code) {
            return __funnelshift_r(word(index), word(min(index + 1, kWords - 1)), (lane % 4 * 2 + code) * kBits);
          };
          weights.pairs[half][p] = __byte_perm(from_code(0), from_code(1), 0x0400 + p * kBits % 4 * 0x0101);
        }
      }
    }
  }
};

// Each byte is one lookup in the pair table, which gives the levels of two neighbouring columns.
template <class Arch, class Format, class T>
  requires kIsOneOf<Format, Table4, Mxfp4>
class Decoder<Arch, Format, T> : public SeparateScales<Arch, Format> {
  using Base = SeparateScales<Arch, Format>;
  static constexpr bool kHasFactors = kIsSame<Format, Table4>;  // MXFP4's levels and scales are exact.
  // The first pair is the scales of both rows. With factors (see factor_of_copy), a second is their rounding error, so
  // that scale times factor is in effect rounded only once. For so small a term the mean factor is close enough.
  using RunScales = ScaleVector<u32, kHasFactors ? 2 : 1>;
  static constexpr float kMeanFactor = 0.8F;

 public:
  using Base::Base;

  static __device__ __forceinline__ void fill_tables(const Weights& w, typename Base::Layout::Tables& tables,
                                                     int threads) {
    float gains[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) gains[i] = kHasFactors ? ptx::rcp_approx(factor_of_copy(first_filled_copy() + i)) : 1;
    fill_pair_table<Format>(w, tables.pairs, threads, [&](int i, float first, float second) {
      return ptx::cvt_rn_x2<Arch, T>(first * gains[i], second * gains[i]);
    });
    if (kHasFactors && threadIdx.x < kWarpSize) {
      const float factor = factor_of_copy(threadIdx.x);
      tables.factors[threadIdx.x] = ptx::cvt_rn_x2<Arch, T>(factor, factor);
    }
    for (int code = threadIdx.x; kIsSame<Format, Table4> && w.has(kNested) && code < nested::kTableSize;
         code += threads)
      tables.levels[code] = __ldg(w.part<float>(kScaleTable) + code);
  }

  __device__ __forceinline__ void prepare(const typename Base::Step& /*packed*/, int step) {
    const u32 copy = copy_for(kHasFactors ? step : 0);
    address_ = ptx::cvta_to_shared(&this->tables_.pairs[0][copy]);
    if constexpr (kHasFactors) factor_ = this->tables_.factors[copy];
    this->prepare_runs([](const auto& upper, const auto& lower) {
      RunScales run{{ptx::cvt_rn_x2<Arch, T>(upper.factor, lower.factor)}};
      if constexpr (kHasFactors) {
        const auto error = [&](float scale, int half) {
          return (scale - T{static_cast<u16>(run.of[0] >> 16 * half)}.widen()) * kMeanFactor;
        };
        run.of[1] = ptx::cvt_rn_x2<Arch, T>(error(upper.factor, 0), error(lower.factor, 1));
      }
      return run;
    });
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile,
                                         WeightFragments& weights) const {
    const auto runs = this->template scales_of<ScaleVector<RunScales, 2>>(k_tile);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      u32 scales = runs.of[run].of[0];
      if constexpr (kHasFactors) scales = ptx::fma_x2<T>(scales, factor_, runs.of[run].of[1]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 codes = packed.chunk(ptx::lane_index() / 4, 2 * k_tile + run)[half * 8 * kKTileBytes / 16];
        const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const u32 levels = look_up_pair(address_, words[p], ptx::lane_index() % 4);
          weights.pairs[half][4 * run + p] = ptx::mul_x2<T>(levels, ptx::broadcast_half(scales, half));
        }
      }
    }
  }

 private:
  u32 address_;  // The shared address of this step's copy of the pair table.
  u32 factor_;   // That copy's factor.
};

// The codes are as in MXFP4. The two scales of a run go from global memory to registers a step ahead, as one load.
template <class Arch, class T>
class Decoder<Arch, Nvfp4, T> : public DecoderBase<Arch, Nvfp4> {
  using Base = DecoderBase<Arch, Nvfp4>;
  using typename Base::Step;

 public:
  using Base::Base;

  static __device__ __forceinline__ void fill_tables(const Weights& w, typename Base::Layout::Tables& tables,
                                                     int threads) {
    fill_pair_table<Nvfp4>(w, tables.pairs, threads, [](int /*copy*/, float first, float second) {
      return ptx::cvt_rn_x2<Arch, T>(first, second);
    });
  }

  __device__ __forceinline__ void fetch_scales(const ScaleRows& rows, int step) {
    const Weights& w = this->args_.w;
    const u32 runs = static_cast<u32>(this->args_.columns) / kRunLength;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row = rows.index[half];
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const u32 own_run = min(static_cast<u32>(2 * (step * kKTilesPerStep + this->own_k_tile()) + run), runs - 1);
        scales_[run][half] = ptx::ld_global_early(w.part<u16>(kScales) + (row * runs + own_run));
      }
      globals_[half] =
          ptx::ld_global_early(w.part<u32>(kScaleScales) + (w.one_scale ? 0 : row / static_cast<u32>(w.block_rows)));
    }
  }

  __device__ __forceinline__ void prepare(const Step& /*packed*/, int /*step*/) {
    ScaleVector<u32, 4> groups;
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const auto scale = [&](int half) {
        const u32 both = ptx::cvt_f16x2_fp8x2<Arch, false>(scales_[group / 2][half]);
        return F16{static_cast<u16>(both >> (group % 2 * 16))}.widen() * float_from_bits(globals_[half]);
      };
      groups.of[group] = this->template narrow_scales<T>(scale(0), scale(1));
    }
    this->publish(groups);
  }

  __device__ __forceinline__ void decode(const Step& packed, int k_tile, WeightFragments& weights) const {
    const auto groups = this->template scales_of<ScaleVector<u32, 4>>(k_tile);
    const u32 address = ptx::cvta_to_shared(&this->tables_.pairs[0][copy_for(0)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2;
      const int half = i % 2;
      const uint4 codes = packed.chunk(ptx::lane_index() / 4, 2 * k_tile + run)[half * 8 * kKTileBytes / 16];
      const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        weights.pairs[half][4 * run + p] = ptx::mul_x2<T>(look_up_pair(address, words[p], ptx::lane_index() % 4),
                                                          ptx::broadcast_half(groups.of[2 * run + p / 2], half));
      }
    }
  }

 private:
  u32 scales_[2][2];  // Indexed by run and half.
  u32 globals_[2];
};

}  // namespace kernlet::kernels
