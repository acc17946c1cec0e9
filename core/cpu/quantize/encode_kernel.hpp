// Encodes the usual blocks, to the reference's bytes. The loops over a run are for the compiler to vectorize.
#pragma once

#include "core/cpu/quantize/nibble_order.hpp"
#include "core/cpu/vector/conversions.hpp"

namespace kernlet::cpu {

template <class V>
class EncodeKernel {
 public:
  template <class Format>
  [[gnu::flatten]] static bool encode_scaled(const EncoderInput& x, const Weights& w, const EncodedBlock& block) {
    Extremes extremes{w.one_scale ? bits_of(*x.given) : 0, 0};
    for (i64 row = block.row; !w.one_scale && row < block.row + block.rows; ++row)
      extremes.merge(extremes_of(x, row * x.stride + block.column, block.columns));
    const Scaling scaling = scaling_of_block<Format>(w, extremes);
    if (!(scaling.factor > 0)) return false;
    if (!w.one_scale || block.index == 0) Format::store_scaling(w, block.index, scaling);
    for (i64 row = block.row; row < block.row + block.rows; ++row) {
      for (i64 column = block.column; column < block.column + block.columns; column += kRunLength) {
        alignas(64) RunValues values;
        load_run(x, row * x.stride + column, values);
        alignas(32) u8 bytes[kRunLength];
        encode_values<Format>(scaling, x.given, values, bytes);
        RunCodes<Format::kCodeBits> codes;
        if constexpr (Format::kCodeBits == 4) {
          NibbleOrder<Format>::pack(bytes, codes.words);
        } else {
          std::memcpy(codes.words, bytes, kRunLength);
        }
        Format::store_run(w, row, column, kRunLength, codes);
      }
    }
    return true;
  }

  [[gnu::flatten]] static bool encode_q8_0(const EncoderInput& x, const Weights& w, const EncodedBlock& block) {
    const Extremes extremes = extremes_of(x, block.column, kRunLength);
    if (extremes.exceed(kFarFromOverflow)) return false;
    const float step = float_from_bits(extremes.largest()) / gguf::Q80::kLargestCode;
    const float inverse = gguf::inverse_of_step(step);
    alignas(64) RunValues values;
    load_run(x, block.column, values);
    u8* to = w.part<u8>(kCodes) + block.index * gguf::Q80::kBlockBytes;
    store(to + gguf::Q80::kDAt, F16::from(step).bits);
    for (int i = 0; i < kRunLength; ++i) {
      const float steps = values[i] * inverse;
      to[gguf::Q80::kCodesAt + i] =
          static_cast<u8>(static_cast<int>(steps + __builtin_copysignf(0x1.fffffep-2F, steps)));
    }
    return true;
  }

  // Where the extremes tie, or one is a zero with its sign, the reference's choice follows the order of the values.
  template <class Format>
  [[gnu::flatten]] static bool encode_nibbles(const EncoderInput& x, const Weights& w, const EncodedBlock& block) {
    constexpr bool kHasOffset = Format::kZero == 0;
    const Extremes extremes = extremes_of(x, block.column, kRunLength);
    const bool is_plain = kHasOffset ? extremes.above != 0 && extremes.below != 0 : extremes.above != extremes.below;
    if (!is_plain || extremes.exceed(kFarFromOverflow)) return false;
    const float highest = float_from_bits(extremes.above);
    const float lowest = kHasOffset || extremes.below > extremes.above ? -float_from_bits(extremes.below) : highest;
    const float step = kHasOffset ? (highest - lowest) / Format::kLargestCode : lowest / -Format::kZero;
    const float inverse = gguf::inverse_of_step(step);
    alignas(64) RunValues values;
    load_run(x, block.column, values);
    alignas(64) int codes[kRunLength];
    for (int i = 0; i < kRunLength; ++i) {
      const float steps = (kHasOffset ? values[i] - lowest : values[i]) * inverse;
      codes[i] = lesser(static_cast<int>(steps + (Format::kZero + 0.5F)), +Format::kLargestCode);
    }
    u8* to = w.part<u8>(kCodes) + block.index * Format::kBlockBytes;
    store(to + Format::kDAt, F16::from(step).bits);
    if (kHasOffset) store(to + Format::kMAt, F16::from(lowest).bits);
    if constexpr (Format::kLargestCode > 15) {
      u32 fifths = 0;
      for (int i = 0; i < kRunLength; ++i) fifths |= static_cast<u32>(codes[i]) >> 4 << i;
      store(to + Format::kHighAt, fifths);
    }
    u8* nibbles = to + Format::kCodesAt;
    for (int i = 0; i < 16; ++i) nibbles[i] = static_cast<u8>((codes[i] & 15) | codes[16 + i] << 4);
    return true;
  }

 private:
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Words = typename V::Words;

  // The reference takes GGUF's blocks of larger values, which may be faults or need a lower step.
  static constexpr float kFarFromOverflow = kLargestHalf / 2;

  static void load_run(const EncoderInput& x, i64 first, RunValues& values) {
    KL_EACH
    for (int i = 0; i < kRunLength; i += V::kLanes)
      store_vector(values + i, Conversions<V>::load(x.data, x.dtype, first + i));
  }

  [[gnu::noinline]] static Extremes extremes_of(const EncoderInput& x, i64 first, i64 count) {
    constexpr u32 kSign = 0x80000000U;
    Ints highest{};
    auto lowest = splat<Words>(kSign);
    for (i64 i = first; i < first + count; i += V::kLanes) {
      const Floats values = Conversions<V>::load(x.data, x.dtype, i);
      highest = as<Ints>(values) > highest ? as<Ints>(values) : highest;
      lowest = as<Words>(values) > lowest ? as<Words>(values) : lowest;
    }
    return {largest_lane(as<Words>(highest)), largest_lane(lowest) - kSign};
  }

  static u32 largest_lane(Words words) {
    alignas(64) u32 lanes[V::kLanes];
    store_vector(lanes, words);
    u32 largest = 0;
#pragma GCC unroll 1
    for (const u32 lane : lanes) largest = greater(largest, lane);
    return largest;
  }

  // The number of rising thresholds below each value, of the first 2^kBits - 1.
  template <int kBits>
  static Ints count_below(const Levels& thresholds, Floats values) {
    const typename V::Table table = V::table_of(thresholds.of);
    Ints count{};
    KL_EACH
    for (int step = 1 << (kBits - 1); step > 0; step /= 2)
      count = values > V::look_up(table, count + (step - 1)) ? count + step : count;
    return count;
  }

  template <class Format>
  static Ints encode_vector(const Scaling& scaling, const float* table, Floats values) {
    static constexpr Levels kNf4 = Nf4::thresholds();
    static constexpr Levels kFp4 = Fp4::thresholds();
    const Floats shares = values * scaling.factor;
    if constexpr (std::is_same_v<Format, Nf4>) {
      return count_below<4>(kNf4, shares);
    } else if constexpr (std::is_same_v<Format, Fp4>) {
      const Ints rank = count_below<3>(kFp4, as<Floats>(as<Words>(shares) & 0x7FFFFFFFU));
      return (splat<Ints>(Fp4::kCodesByRank) >> 4 * rank & 7) | ((shares <= -0x1p-126F) & Fp4::kSignBit);
    } else {
      Ints code{};
      KL_EACH
      for (int step = Map8::kTableSize / 2; step > 0; step /= 2) {
        const Floats edge = (V::gather(table + step - 1, code) + V::gather(table + step, code)) * 0.5F;
        code += (step > 1 ? shares >= edge : shares > edge) & step;
      }
      return code;
    }
  }

  template <class Format>
  static void encode_values(const Scaling& scaling, const float* table, RunValues& values, u8* bytes) {
    alignas(64) u32 codes[kRunLength];
    if constexpr (std::is_base_of_v<Table4, Format> || std::is_same_v<Format, Map8>) {
      for (int i = 0; i < kRunLength; i += V::kLanes)
        store_vector(codes + i, encode_vector<Format>(scaling, table, load_vector<Floats>(values + i)));
    } else if constexpr (std::is_same_v<Format, RowInt8>) {
      u16 halves[kRunLength];
      for (int i = 0; i < kRunLength; i += V::kLanes) {
        V::store_halves(halves + i, load_vector<Floats>(values + i));
        store_vector(values + i, V::load_halves(halves + i));
      }
      encode_values<InputInt8>(scaling, table, values, bytes);
      return;
    } else {
      for (int i = 0; i < kRunLength; ++i) codes[i] = Format::encode(scaling, table, values[i]);
    }
    for (int i = 0; i < kRunLength; ++i) bytes[i] = static_cast<u8>(codes[i]);
  }
};

template <class V, class... Formats>
BlockEncoder encoder_among(int format, FormatList<Formats...> /*all*/) {
  BlockEncoder found = nullptr;
  if constexpr (((Formats::kEncoder == Encoder::kScaled) && ...)) {
    ((found = Formats::kId == format ? EncodeKernel<V>::template encode_scaled<Formats> : found), ...);
  } else {
    ((found = Formats::kId == format ? EncodeKernel<V>::template encode_nibbles<Formats> : found), ...);
  }
  return found;
}

// Null for a format that is not listed here, which the reference then encodes.
template <class V>
BlockEncoder encoder_for(int format, bool is_input) {
  using Scaled = FormatList<Nf4, Fp4, Map8, RowInt8, Grouped<4>, Grouped<8>, Fp8E4m3, Fp8E5m2, Mxfp4>;
  if (is_input && format == InputInt8::kId) return EncodeKernel<V>::template encode_scaled<InputInt8>;
  if (format == gguf::Q80::kId) return EncodeKernel<V>::encode_q8_0;
  const BlockEncoder scaled = encoder_among<V>(format, Scaled{});
  return scaled != nullptr ? scaled
                           : encoder_among<V>(format, FormatList<gguf::Q40, gguf::Q41, gguf::Q50, gguf::Q51>{});
}

}  // namespace kernlet::cpu
