// Decoders for GGUF's types, whose layouts core/formats gives. The most used ones decode straight to fragments.
#pragma once

#include "plugins/families/matmul/kernels/decoders/decoder.cuh"
#include "plugins/families/matmul/kernels/decoders/pair_table.cuh"
#include "plugins/kernels/byte_run.cuh"

namespace kernlet::kernels {

__device__ __forceinline__ float half_at(const u8* at) { return reinterpret_cast<const F16*>(at)->widen(); }

// A block is a run, and starts with its scale.
template <class Arch, class Format, class T>
  requires kIsOneOf<Format, gguf::Q40, gguf::Q80>
class Decoder<Arch, Format, T> : public DecoderBase<Arch, Format> {
  using Base = DecoderBase<Arch, Format>;

 public:
  using Base::Base;

  __device__ __forceinline__ void prepare(const typename Base::Step& packed, int step) {
    ScaleVector<u32, 2> runs;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int block = 2 * this->own_k_tile() + run;
      const auto scale = [&](int half) {
        return half_at(packed.own_row(half) + block * Format::kBlockBytes + Format::kDAt);
      };
      const bool is_inside = step * kStepColumns + block * kRunLength < static_cast<int>(this->args_.columns);
      runs.of[run] = this->template narrow_scales<T>(scale(0), scale(1), is_inside);
    }
    this->publish(runs);
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile,
                                         WeightFragments& weights) const {
    const auto runs = this->template scales_of<ScaleVector<u32, 2>>(k_tile);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const u32 scales = runs.of[run];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u8* codes = packed.own_row(half) + (2 * k_tile + run) * Format::kBlockBytes + Format::kCodesAt;
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const u32 integers = kIsSame<Format, gguf::Q40>
                                   ? ptx::dequant_u4_minus_8<T>(this->own_word(codes) >> (p % 2 * 8 + p / 2 * 4))
                                   : ptx::dequant_s8<T>(this->own_bytes(codes + 8 * p));
          weights.pairs[half][4 * run + p] = ptx::mul_x2<T>(integers, ptx::broadcast_half(scales, half));
        }
      }
    }
  }
};

// A super-block is a step. scale * code - minimum is taken as scale * (code - zero) + offset, where `zero` is the code
// that stands nearest to 0. The offset, which must be rounded, is then no larger than any weight of the run.
template <class Arch, class Format, class T>
  requires kIsOneOf<Format, gguf::Q4K, gguf::Q5K>
class Decoder<Arch, Format, T> : public DecoderBase<Arch, Format> {
  using Base = DecoderBase<Arch, Format>;
  using Base::own_k_tile;
  using Base::own_word;
  static constexpr int kLargestCode = Format::kLargestCode;

 public:
  using Base::Base;

  __device__ __forceinline__ void prepare(const typename Base::Step& packed, int /*step*/) {
    // A byte in the mantissa of 2^23 is added to it.
    const auto of_run = [](u32 bytes, int run) {
      return float_from_bits(ptx::prmt(bytes, bits_of(0x1p23F), 0x7440 + own_k_tile() % 2 * 2 + run)) - 0x1p23F;
    };
    ScaleVector<u32, 4> scalings;  // Scale and offset, indexed by run and half.
    float zero_terms[2][2];        // Each has dequant_minus_zero's operand in its low 16 bits.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // header.x is the super-block's d and dmin. The other words hold a 6-bit scale and minimum for each run: those of
      // runs 0 to 3 whole, and those of runs 4 to 7 as a nibble of header.w below two spare bits of the others.
      const uint4 header = *reinterpret_cast<const uint4*>(packed.own_row(half) + Format::kHeaderAt);
      const auto six_bits = [&](u32 word, u32 low_nibbles) {
        return own_k_tile() < 2 ? word & 0x3F3F3F3F : (low_nibbles & 0x0F0F0F0F) | ((word >> 2) & 0x30303030);
      };
      const u32 scales = six_bits(header.y, header.w);
      const u32 minimums = six_bits(header.z, header.w >> 4);
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const float scale = this->gains.apply(F16{static_cast<u16>(header.x)}.widen() * of_run(scales, run), half);
        const float minimum =
            this->gains.apply(F16{static_cast<u16>(header.x >> 16)}.widen() * of_run(minimums, run), half);
        // zero = minimum / scale, clamped to the codes. From 2^23 on floats are integers, so the fma rounds it.
        constexpr float kTermOfNoZero = 0x1p23F + (ptx::kMagic<T> & 0xFFFF) + kLargestCode;
        const float share = __saturatef(minimum * ptx::rcp_approx(kLargestCode * scale));
        zero_terms[run][half] = fmaf(share, -kLargestCode, kTermOfNoZero);
        scalings.of[2 * run + half] =
            ptx::cvt_rn_x2<Arch, T>(scale, fmaf(scale, kTermOfNoZero - zero_terms[run][half], -minimum));
      }
    }
    const auto both_rows = [&](int run) {
      return __byte_perm(bits_of(zero_terms[run][0]), bits_of(zero_terms[run][1]), 0x5410);
    };
    this->publish(scalings);
    this->template publish<sizeof(scalings)>(ScaleVector<u32, 2>{{both_rows(0), both_rows(1)}});
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile, WeightFragments& weights) {
    const auto scalings = this->template scales_of<ScaleVector<u32, 4>>(k_tile);
    const auto zero_terms = this->template scales_of<ScaleVector<u32, 2>, sizeof(scalings)>(k_tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u8* codes = packed.own_row(half) + Format::kLowAt + 32 * k_tile;
      const u32 words[] = {own_word(codes), own_word(codes + 16)};
      if (kLargestCode > 15 && k_tile == 0) {
        fifths_[half][0] = own_word(packed.own_row(half) + Format::kHighAt);
        fifths_[half][1] = own_word(packed.own_row(half) + Format::kHighAt + 16);
      }
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const u32 scaling = scalings.of[2 * run + half];
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          u32 bytes = words[p / 2] >> (run * 4);
          if constexpr (kLargestCode > 15) {  // The run's fifth bits move to bit 4 of each byte.
            const u32 fifths = fifths_[half][p / 2];
            bytes = ptx::lop3_and_or(bytes, 15 * kEachByte,
                                     __funnelshift_r(fifths, fifths, 2 * k_tile + run - 4) & (16 * kEachByte));
          }
          const u32 integers = ptx::dequant_minus_zero<T, kLargestCode>(bytes >> (p % 2 * 8),
                                                                        ptx::broadcast_half(zero_terms.of[run], half));
          weights.pairs[half][4 * run + p] =
              ptx::fma_x2<T>(integers, ptx::broadcast_half(scaling, 0), ptx::broadcast_half(scaling, 1));
        }
      }
    }
  }

 private:
  u32 fifths_[2][2];  // Q5_K's, which a whole step shares.
};

// IQ4_NL, IQ4_XS and MXFP4. A byte holds columns 16 apart, so the lane swaps nibbles until each byte is a pair of
// neighbours for the pair table. In IQ4 the levels are divided by 128 and the scales multiplied by it, so that in f16 a
// scale is subnormal only where its weights are.
template <class Arch, GgufOfTable Format, class T>
class Decoder<Arch, Format, T> : public DecoderBase<Arch, Format> {
  using Base = DecoderBase<Arch, Format>;
  static constexpr int kBlockRuns = Format::kRules.default_block / kRunLength;
  static constexpr float kGain = kIsSame<Format, gguf::Mxfp4> ? 1 : 128;

 public:
  using Base::Base;

  static __device__ __forceinline__ void fill_tables(const Weights& w, typename Base::Layout::Tables& tables,
                                                     int threads) {
    fill_pair_table<Format>(w, tables.pairs, threads, [](int /*copy*/, float first, float second) {
      return ptx::cvt_rn_x2<Arch, T>(first / kGain, second / kGain);
    });
  }

  __device__ __forceinline__ void prepare(const typename Base::Step& packed, int step) {
    ScaleVector<u32, 2> runs;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const u32 index = 2 * this->own_k_tile() + run;
      const auto scale = [&](int half) {
        return kGain *
               Format::unpack(row_of(packed, half) + index / kBlockRuns * Format::kBlockBytes, index % kBlockRuns)
                   .scales[0];
      };
      const bool is_inside = step * kStepColumns + index * kRunLength < static_cast<u32>(this->args_.columns);
      runs.of[run] = this->template narrow_scales<T>(scale(0), scale(1), is_inside);
    }
    this->publish(runs);
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile,
                                         WeightFragments& weights) const {
    constexpr int kRunPitch = kBlockRuns == 1 ? Format::kBlockBytes : kRunNibbleBytes;
    const auto runs = this->template scales_of<ScaleVector<u32, 2>>(k_tile);
    const u32 address = ptx::cvta_to_shared(&this->tables_.pairs[0][copy_for(0)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int run = i / 2;
      const int half = i % 2;
      const u32 word = word_at(row_of(packed, half) + Format::kCodesAt + (2 * k_tile + run) * kRunPitch);
      const u32 differences = (word ^ (word >> 12)) & 0xF0F0;
      const u32 pairs = word ^ (differences * 0x1001);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        weights.pairs[half][4 * run + p] =
            ptx::mul_x2<T>(look_up_pair(address, pairs, p), ptx::broadcast_half(runs.of[run], half));
      }
    }
  }

 private:
  // MXFP4's blocks have an odd size, so its rows may start anywhere.
  static __device__ __forceinline__ const u8* row_of(const typename Base::Step& packed, int half) {
    return Format::kAlignment == 1 ? packed.row(ptx::lane_index() / 4 + 8 * half) : packed.own_row(half);
  }
  static __device__ __forceinline__ u32 word_at(const u8* sixteen) {
    const u8* own = sixteen + ptx::lane_index() % 4 * 2;
    return Format::kAlignment > 1 ? Base::own_word(sixteen) : own[0] | own[8] << 8 | own[1] << 16 | own[9] << 24;
  }
};

// A super-block is a step, with a scale for each 16 columns. In f16 the codes are divided by 16 and the scales
// multiplied by it, so that a scale is subnormal only where its weights are.
template <class Arch, class T>
class Decoder<Arch, gguf::Q6K, T> : public DecoderBase<Arch, gguf::Q6K> {
  using Base = DecoderBase<Arch, gguf::Q6K>;
  using Base::own_k_tile;
  using Base::own_word;
  using typename Base::Step;

 public:
  using Base::Base;

  __device__ __forceinline__ void prepare(const Step& packed, int /*step*/) {
    ScaleVector<u32, 4> groups;
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      // A group's scale is the super-block's d times a signed byte.
      const auto scale = [&](int half) {
        const u8* block = packed.own_row(half);
        return half_at(block + gguf::Q6K::kDAt) * (ptx::kIsF16<T> ? 16 : 1) *
               difference_of(block[gguf::Q6K::kScalesAt + 4 * own_k_tile() + group] ^ 128, 128);
      };
      groups.of[group] = this->template narrow_scales<T>(scale(0), scale(1));
    }
    this->publish(groups);
  }

  __device__ __forceinline__ void decode(const Step& packed, int k_tile, WeightFragments& weights) {
    if (k_tile % 2 == 0) read_codes(packed, k_tile / 2);
    const auto groups = this->template scales_of<ScaleVector<u32, 4>>(k_tile);
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const u32 scales = groups.of[group];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // A code's top two bits move to bits 4 and 5, above its low nibble.
        const u32 high = highs_[half][group % 2];
        const int from_bit = k_tile % 2 * 4 + group / 2 * 2;
        const u32 moved = __funnelshift_r(high, high, from_bit - 4);
        const u32 codes =
            ptx::lop3_and_or(lows_[half][group] >> (k_tile % 2 * 4), 15 * kEachByte, moved & (48 * kEachByte));
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          // 0x5400 is 64 in f16, whose last place is 1/16. The prmt puts two codes in the magic number's mantissas.
          constexpr u32 kMagic = ptx::kIsF16<T> ? 0x5400 * ptx::kEachHalf : ptx::kMagic<T>;
          const u32 integers = ptx::add_x2<T>(__byte_perm(codes, kMagic, 0x5250 + p * 0x0101),
                                              (kMagic | ptx::kSignBits) + gguf::Q6K::kZero * ptx::kEachHalf);
          weights.pairs[half][2 * group + p] = ptx::mul_x2<T>(integers, ptx::broadcast_half(scales, half));
        }
      }
    }
  }

 private:
  // Two k-tiles share their bytes, which are read only once, since wgmma uses most of shared memory's bandwidth.
  __device__ __forceinline__ void read_codes(const Step& packed, int side) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u8* block = packed.own_row(half);
#pragma unroll
      for (int i = 0; i < 4; ++i) lows_[half][i] = own_word(block + gguf::Q6K::kLowAt + side * 64 + i * 16);
#pragma unroll
      for (int i = 0; i < 2; ++i) highs_[half][i] = own_word(block + gguf::Q6K::kHighAt + side * 32 + i * 16);
    }
  }

  u32 lows_[2][4];
  u32 highs_[2][2];
};

// Any other type: each lane decodes a run with the format's own code, and the warp rearranges them in shared memory.
template <class Arch, DecodedByRuns Format, class T>
class Decoder<Arch, Format, T> : public DecoderBase<Arch, Format> {
  using Base = DecoderBase<Arch, Format>;
  static constexpr int kBlockRuns = Format::kRules.default_block / kRunLength;

 public:
  using Base::Base;

  __device__ __forceinline__ void prepare(const typename Base::Step& packed, int step) {
    runs_left_ = static_cast<int>(this->args_.columns) / kRunLength - step * 2 * kKTilesPerStep;
    if constexpr (!Arch::kBf16) {  // The gains must see the step's scales before any is decoded.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const ByteRun run = run_at(packed, ptx::lane_index() / 4 + i % 2 * 8, 2 * this->own_k_tile() + i / 2);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          this->gains.notice(fmaxf(fabsf(run.scales[half]), fabsf(run.offsets[half])), i % 2);
      }
      row_gain_ = this->gains.of_row(ptx::lane_index() % kMmaRows);
    }
  }

  __device__ __forceinline__ void decode(const typename Base::Step& packed, int k_tile,
                                         WeightFragments& weights) const {
    const int row = ptx::lane_index() % kMmaRows;
    const int side = ptx::lane_index() / kMmaRows;
    const ByteRun run = run_at(packed, row, 2 * k_tile + side);
    auto* chunks = reinterpret_cast<uint4*>(this->scratch_.bytes + row * (sizeof(this->scratch_.bytes) / kMmaRows));
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const auto pair = [&](int i) {
        return kIsSame<Format, gguf::Q2K> ? dithered_pair_of(run, 2 * k_tile + side, 4 * chunk + i)
                                          : pair_of(run, 4 * chunk + i);
      };
      chunks[4 * side + chunk] = {pair(0), pair(1), pair(2), pair(3)};
    }
    __syncwarp();
#pragma unroll
    for (int p = 0; p < 8; p += 2) {
      const uint4 words = ptx::ldmatrix_x4(chunks + p + side);
      weights.pairs[0][p] = words.x;
      weights.pairs[1][p] = words.y;
      weights.pairs[0][p + 1] = words.z;
      weights.pairs[1][p + 1] = words.w;
    }
  }

 private:
  // Past the end of the row, it gives the step's first run again.
  [[nodiscard]] __device__ __forceinline__ ByteRun run_at(const typename Base::Step& packed, int row, int index) const {
    if (index >= runs_left_) index = 0;
    return bytes_of_run<Format>(
        Format::unpack(packed.row(row) + index / kBlockRuns * Format::kBlockBytes, index % kBlockRuns));
  }

  // The zero point is subtracted exactly, before the scale. Wide codes are divided by a gain that the scale makes up
  // for, so that in f16 a scale is subnormal only where its weights nearly are.
  [[nodiscard]] __device__ __forceinline__ u32 pair_of(const ByteRun& run, int pair) const {
    const int half = pair / (kHalfRun / 2);
    const float gain = ptx::kIsF16<T> && !kHasOffsets<Format> && run.zeros[0] >= 16 ? 8 : 1;
    // bf16's mantissa holds seven bits. Codes around 128 stay within 63 of it.
    const u32 lowered = !kHasOffsets<Format> && run.zeros[0] == 128 ? 64 : 0;
    const u32 codes =
        __byte_perm(run.codes.words[pair / 2] - lowered * kEachByte, ptx::kMagic<T>, pair % 2 == 0 ? 0x5150 : 0x5352);
    const float zero = (ptx::kMagicValue<T> + difference_of(run.zeros[half], lowered)) / -gain;
    const u32 terms = ptx::cvt_rn_x2<Arch, T>(1 / gain, zero);
    const u32 scaling = ptx::cvt_rn_x2<Arch, T>(run.scales[half] * gain * row_gain_, run.offsets[half] * row_gain_);
    const u32 integers = ptx::fma_x2<T>(codes, ptx::broadcast_half(terms, 0), ptx::broadcast_half(terms, 1));
    return ptx::fma_x2<T>(integers, ptx::broadcast_half(scaling, 0), ptx::broadcast_half(scaling, 1));
  }

  // Beside an outlier, Q2_K's groups share the same four levels, whose rounding errors would add up. So each group of a
  // super-block rounds them with a dither of its own, and the codes pick among them.
  [[nodiscard]] __device__ __forceinline__ u32 dithered_pair_of(const ByteRun& run, int index, int pair) const {
    const int half = pair / (kHalfRun / 2);
    const auto level = [&](int code) {
      return fmaf(run.scales[half], difference_of(code, run.zeros[half]), run.offsets[half]) * row_gain_;
    };
    const u32 dither = is_finite(level(0)) ? (2 * index + half) * (7U << 28) + (1U << 27) : 0;
    const u32 selectors = run.codes.words[pair / 2] * 0x22 + 0x10 * kEachByte;  // Code c picks bytes 2c and 2c + 1.
    return ptx::prmt(ptx::cvt_dithered_x2<Arch, T>(level(0), dither, level(1), dither),
                     ptx::cvt_dithered_x2<Arch, T>(level(2), dither, level(3), dither), selectors >> (pair % 2 * 16));
  }

  int runs_left_;
  float row_gain_ = 1;
};

}  // namespace kernlet::kernels
