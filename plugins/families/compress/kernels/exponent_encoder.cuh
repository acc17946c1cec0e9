// A warp encodes a tile of weights. It makes a table of each exponent's code, so that no lane branches on its escapes.
#pragma once

#include "plugins/families/compress/kernels/exponent_tile.cuh"

namespace kernlet::kernels {

// An entry has the length of the rank's code in its low five bits, and then the digit. An escape that is too rare for
// the table, and may have no rank, has all bits set.
struct alignas(8) ExponentTable {
  static constexpr int kDigitBit = 5;

  u8 entries[256];

  // The lanes fill in the 31 exponents down from the highest that has a rank, and 0.
  __device__ __forceinline__ void fill(const compressed::ExponentCode& code) {
    const int lane = ptx::lane_index();
    __syncwarp();
    reinterpret_cast<u64*>(entries)[lane] = ~u64{0};
    __syncwarp();
    const int exponent = lane == kWarpSize - 1 ? 0 : code.top + compressed::kMostAbove - lane;
    const auto digit = static_cast<u32>(code.top - exponent);
    const int escape = compressed::kEscape << kDigitBit | (code.rank_of(exponent) + 1);
    if (lane == kWarpSize - 1 || (exponent > 0 && exponent < 256))
      entries[exponent] = digit < compressed::kEscape ? digit << kDigitBit : escape;
    __syncwarp();
  }

  // The dot product picks the byte and adds the table's address, on a pipe that has little else to do.
  [[nodiscard]] __device__ __forceinline__ u32 at(u32 exponents, int byte) const {
    return *static_cast<const u8*>(
        __cvta_shared_to_generic(__dp4a(exponents, 1U << 8 * byte, ptx::cvta_to_shared(entries))));
  }
};

template <class Arch, class T>
class ExponentEncoder {
 public:
  // Replaces the rows in `buffer` by the tile's body. Returns its descriptor, or 0 if such a tile does not suit the
  // values.
  template <class Input>
  __device__ __forceinline__ u32 encode(const Input& input, uint4* buffer, ExponentTable& table) {
    const uint4* const row = buffer + ptx::lane_index() * TileLayout<T>::kPitch;
    LaneRow<T> own;
#pragma unroll
    for (int i = 0; i < TileLayout<T>::kRowVectors; ++i) {
      const uint4 vector = row[i];
      memcpy(own.words + 4 * i, &vector, sizeof(vector));
    }
    if constexpr (sizeof(T) == 2) {
      u32 in_any = 0;
      int alike_pairs = 0;
#pragma unroll
      for (int i = 0; i < own.kWords; ++i) {
        in_any |= own.words[i];
        if (i % 4 == 0) alike_pairs += (own.words[i] ^ own.words[i] << 16) >> (16 + kLayout.mantissa_bits) == 0 ? 1 : 0;
      }
      in_any = ptx::redux_or<Arch>(in_any | in_any >> 16);
      if (compressed::is_predictable(ptx::redux_add<Arch>(alike_pairs), in_any, T::kDtype)) return 0;
      is_short_ = T::kDtype == F16::kDtype && (in_any & 7) == 0;
    }
    own.transpose();
    LaneBytes exponents;
    take_apart(own, exponents);
    choose_code(exponents);
    table.fill(code_);
    look_up(exponents, table);
    if (!has_ranks_) count_ranks(row);
    const int inclusive = ptx::warp_inclusive_sum(rank_bits_);
    bits_before_ = 8 + inclusive - rank_bits_;
    bytes_ = layout().body_bytes(__shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1));
    if (__any_sync(ptx::kFullMask, bytes_ > compressed::most_packed_bytes(input.raw_bytes())) != 0) return 0;
    write(input, reinterpret_cast<u32*>(buffer));
    return compressed::TileDescriptor::of_exponents(bytes_, code_.has_zeros).bits();
  }

 private:
  static constexpr compressed::ExponentLayout kLayout = compressed::ExponentLayout::of(T::kDtype);

  // The body overwrites the rows, so ranks that were not kept are read again from `input`.
  template <class Input>
  __device__ __forceinline__ void write(const Input& input, u32* body) const {
    const int lane = ptx::lane_index();
    u32* const tail = body + kLayout.words_before_tail();
    const int tail_words = (bytes_ >> 2) - kLayout.words_before_tail() - kWarpSize * layout().bit_words;
    __syncwarp();
    body[lane] = low_digits_;
    body[kWarpSize + lane] = high_digits_;
#pragma unroll
    for (int j = 0; j < kLayout.byte_words; ++j) body[(2 + j) * kWarpSize + lane] = bytes_of_rest_[j];
#pragma unroll
    for (int bit = 0; bit < kLayout.bit_words; ++bit) {
      if (!is_short_) tail[tail_words + bit * kWarpSize + lane] = bits_of_rest_[bit];
    }
#pragma unroll 1
    for (int i = lane; i < tail_words; i += kWarpSize)
      tail[i] = i == 0 ? code_.top | (is_short_ ? compressed::ExponentLayout::kShortFlag : 0) : 0;
    __syncwarp();
    if (has_ranks_) {
      const auto low = static_cast<u32>(ranks_);
      const auto high = static_cast<u32>(ranks_ >> 32);
      const u32 parts[] = {__funnelshift_l(0, low, bits_before_), __funnelshift_l(low, high, bits_before_),
                           __funnelshift_l(high, 0, bits_before_)};
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (parts[i] != 0) atomicOr(tail + bits_before_ / 32 + i, parts[i]);
      }
    } else {
      u32 position = bits_before_ - 1;
#pragma unroll 1
      for (u32 left = low_digits_ & high_digits_; left != 0; left &= left - 1) {
        position +=
            1 + code_.rank_of(exponent_in(input.in_global_memory(lane * compressed::kLaneLength + __ffs(left) - 1)));
        atomicOr(tail + position / 32, 1U << position % 32);
      }
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ __forceinline__ compressed::ExponentLayout layout() const {
    return compressed::ExponentLayout::of(T::kDtype, is_short_);
  }
  static __device__ __forceinline__ int exponent_in(u32 bits) {
    return static_cast<int>(bits >> kLayout.mantissa_bits) & ((1 << kLayout.exponent_bits) - 1);
  }

  __device__ __forceinline__ void take_apart(LaneRow<T>& own, LaneBytes& exponents) {
    LaneBytes lows;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const u32 high = own.high(j);
      const u32 low = lows[j] = own.low(j);
      if constexpr (T::kDtype == Bf16::kDtype) {
        exponents[j] = blend(kEachByte, low >> 7, high << 1);
        bytes_of_rest_[j] = blend(0x80 * kEachByte, high, low);
      } else {
        exponents[j] = high >> kLayout.mantissa_bits % 8 & ((1 << kLayout.exponent_bits) - 1) * kEachByte;
        if constexpr (sizeof(T) == 2)
          bytes_of_rest_[j] = blend(0x80 * kEachByte, high, blend(0x60 * kEachByte, high << 5, low >> 3));
      }
    }
#pragma unroll
    for (int bit = 0; bit < kLayout.bit_words; ++bit)
      bits_of_rest_[bit] = word_of_bits(lows, sizeof(T) == 1 && bit == kLayout.mantissa_bits ? 7 : bit);
  }

  __device__ __forceinline__ void choose_code(const LaneBytes& exponents) {
    u32 sum = 0;
    u32 not_zero = 0;
#pragma unroll
    for (const u32 four : exponents) {
      sum = __dp4a(four, kEachByte, sum);
      not_zero =
          __dp4a((((four & 0x7F * kEachByte) + 0x7F * kEachByte) | four) & 0x80 * kEachByte, kEachByte, not_zero);
    }
    const u32 both = ptx::redux_add<Arch>(sum << 12 | not_zero >> 7);
    code_ = compressed::ExponentCode::fitting(static_cast<int>(both >> 12), static_cast<int>(both & 0xFFF));
  }

  // A byte of each register belongs to the same quarter of the lane's values, whose ranks gather in one word, the last
  // first. A funnel shift by a code's length brings in just that code, and none for a length of 0.
  __device__ __forceinline__ void look_up(const LaneBytes& exponents, const ExponentTable& table) {
    LaneBytes entries;
    u32 quarters[4] = {};
    u32 lengths = 0;
    u32 in_any = 0;
#pragma unroll
    for (int j = 7; j >= 0; --j) {
      entries[j] = 0;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const u32 entry = table.at(exponents[j], quarter);
        quarters[quarter] = __funnelshift_l(1U << 31, quarters[quarter], entry);
        entries[j] += entry << 8 * quarter;
      }
      lengths += entries[j] & 0x1F * kEachByte;
      in_any |= entries[j];
    }
    low_digits_ = word_of_bits(entries, ExponentTable::kDigitBit);
    high_digits_ = word_of_bits(entries, ExponentTable::kDigitBit + 1);
    rank_bits_ = static_cast<int>(__dp4a(lengths, kEachByte, 0U));
    has_ranks_ = (in_any & 0x80 * kEachByte) == 0 && (lengths & 0xE0 * kEachByte) == 0 && rank_bits_ <= 64;
    ranks_ = quarters[3];
#pragma unroll
    for (int quarter = 2; quarter >= 0; --quarter) ranks_ = ranks_ << (lengths >> 8 * quarter & 31) | quarters[quarter];
  }

  __device__ __forceinline__ void count_ranks(const uint4* row) {
    rank_bits_ = 0;
#pragma unroll 1
    for (u32 left = low_digits_ & high_digits_; left != 0; left &= left - 1)
      rank_bits_ +=
          1 + code_.rank_of(exponent_in(reinterpret_cast<const typename Element<T>::Bits*>(row)[__ffs(left) - 1]));
  }

  compressed::ExponentCode code_;
  bool is_short_ = false;
  int bytes_;
  u32 low_digits_;
  u32 high_digits_;
  u32 bytes_of_rest_[greater(kLayout.byte_words, 1)];
  u32 bits_of_rest_[greater(kLayout.bit_words, 1)];
  bool has_ranks_;  // Most lanes' ranks fit 64 bits, and are kept.
  u64 ranks_;
  int rank_bits_;
  u32 bits_before_;
};

}  // namespace kernlet::kernels
