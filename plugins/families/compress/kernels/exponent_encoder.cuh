// A warp encodes a tile of weights. It makes a table of each exponent's code, so that no lane branches on its escapes.
#pragma once

#include "plugins/families/compress/kernels/exponent_tile.cuh"

namespace kernlet::kernels {

// An entry has the length of the rank's code in its low five bits, and then the digit. An exponent without a rank has
// all bits set.
struct alignas(8) ExponentTable {
  static constexpr int kDigitBit = 5;

  u8 entries[256];

  // Each lane fills in one rank, and the first few a digit too.
  __device__ __forceinline__ void fill(const compressed::ExponentCode& code) {
    using compressed::kEscape;
    const int lane = ptx::lane_index();
    __syncwarp();
    reinterpret_cast<u64*>(entries)[lane] = ~u64{0};
    __syncwarp();
    const int exponent = code.exponent_of(lane);
    if (exponent >= 0 && exponent < 256 && code.rank_of(exponent) == lane)
      entries[exponent] = kEscape << kDigitBit | (lane + 1);
    __syncwarp();
    if (lane < kEscape && lane <= code.top) entries[code.top - lane] = lane << kDigitBit;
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
  __device__ __forceinline__ u32 encode(int raw_bytes, uint4* buffer, ExponentTable& table) {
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
    const auto rank_bits = static_cast<int>(__dp4a(lengths_, kEachByte, 0U));
    const int inclusive = ptx::warp_inclusive_sum(rank_bits);
    bits_before_ = 8 + inclusive - rank_bits;
    bytes_ = layout().body_bytes(__shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1));
    if (__any_sync(ptx::kFullMask, lacks_rank_ || bytes_ > compressed::most_packed_bytes(raw_bytes)) != 0) return 0;
    write(reinterpret_cast<u32*>(buffer));
    return compressed::TileDescriptor::of_exponents(bytes_, code_.has_zeros).bits();
  }

 private:
  static constexpr compressed::ExponentLayout kLayout = compressed::ExponentLayout::of(T::kDtype);

  __device__ __forceinline__ void write(u32* body) {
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
    u32 positions[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      positions[quarter] = __dp4a(lengths_, kEachByte >> 8 >> 8 * (3 - quarter), bits_before_);
    if (__any_sync(ptx::kFullMask, (lengths_ & 0xE0 * kEachByte) != 0) == 0) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        u32* const word = tail + positions[quarter] / 32;
        const u32 beyond = __funnelshift_l(quarters_[quarter], 0, positions[quarter]);
        atomicOr(word, __funnelshift_l(0, quarters_[quarter], positions[quarter]));
        if (beyond != 0) atomicOr(word + 1, beyond);
      }
    } else {
      write_each_rank(tail, positions);
    }
    __syncwarp();
  }

  // For quarters whose ranks do not fit a word. Later blocks wait for this one, so even this rare case must be quick.
  // The entries shift down, so that the rolled loop indexes no register array.
  __device__ __forceinline__ void write_each_rank(u32* tail, u32 (&positions)[4]) {
#pragma unroll 1
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const u32 length = entries_[0] >> 8 * quarter & 31;
        const u32 last = (positions[quarter] += length) - 1;
        if (length != 0) atomicOr(tail + last / 32, 1U << last % 32);
      }
#pragma unroll
      for (int i = 1; i < 8; ++i) entries_[i - 1] = entries_[i];
    }
  }

  [[nodiscard]] __device__ __forceinline__ compressed::ExponentLayout layout() const {
    return compressed::ExponentLayout::of(T::kDtype, is_short_);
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
    u32 in_any = 0;
#pragma unroll
    for (int j = 7; j >= 0; --j) {
      entries_[j] = 0;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const u32 entry = table.at(exponents[j], quarter);
        quarters_[quarter] = __funnelshift_l(1U << 31, quarters_[quarter], entry);
        entries_[j] += entry << 8 * quarter;
      }
      lengths_ += entries_[j] & 0x1F * kEachByte;
      in_any |= entries_[j];
    }
    low_digits_ = word_of_bits(entries_, ExponentTable::kDigitBit);
    high_digits_ = word_of_bits(entries_, ExponentTable::kDigitBit + 1);
    lacks_rank_ = (in_any & 0x80 * kEachByte) != 0;
  }

  compressed::ExponentCode code_;
  bool is_short_ = false;
  int bytes_;
  u32 low_digits_;
  u32 high_digits_;
  u32 bytes_of_rest_[greater(kLayout.byte_words, 1)];
  u32 bits_of_rest_[greater(kLayout.bit_words, 1)];
  LaneBytes entries_;
  u32 quarters_[4] = {};
  u32 lengths_ = 0;  // A byte for each quarter.
  bool lacks_rank_;
  u32 bits_before_;
};

}  // namespace kernlet::kernels
