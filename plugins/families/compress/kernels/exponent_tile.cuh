// A warp encodes or decodes a tile of weights, as core/formats/compressed/exponents.hpp lays it out. A lane works on
// four bytes at once. Its register j holds values j, j + 8, j + 16 and j + 24, so that shifting it by j gives each
// value's bit its own place in a word.
#pragma once

#include "core/formats/compressed/exponents.hpp"
#include "plugins/families/compress/kernels/tile_rows.cuh"

namespace kernlet::kernels {

constexpr u32 kEachByte = 0x01010101;
using LaneBytes = u32[8];

// Transposes four rows of four bytes.
__device__ __forceinline__ void transpose_bytes(u32& a, u32& b, u32& c, u32& d) {
  const u32 pairs[] = {__byte_perm(a, b, 0x5140), __byte_perm(c, d, 0x5140), __byte_perm(a, b, 0x7362),
                       __byte_perm(c, d, 0x7362)};
  a = __byte_perm(pairs[0], pairs[1], 0x5410);
  b = __byte_perm(pairs[0], pairs[1], 0x7632);
  c = __byte_perm(pairs[2], pairs[3], 0x5410);
  d = __byte_perm(pairs[2], pairs[3], 0x7632);
}

// A lane's row of a tile. After `transpose`, which is its own inverse, `high` and `low` give the bytes of its values.
template <class T>
struct LaneRow {
  static constexpr int kWords = compressed::kLaneLength * sizeof(T) / 4;
  static constexpr int kQuarter = kWords / 4;

  u32 words[kWords];

  __device__ __forceinline__ void transpose() {
#pragma unroll
    for (int i = 0; i < kQuarter; ++i)
      transpose_bytes(words[i], words[i + kQuarter], words[i + 2 * kQuarter], words[i + 3 * kQuarter]);
  }
  __device__ __forceinline__ u32& low(int j) { return words[j * sizeof(T) / 4 + j * sizeof(T) % 4 * kQuarter]; }
  __device__ __forceinline__ u32& high(int j) {
    return words[j * sizeof(T) / 4 + (j * sizeof(T) % 4 + sizeof(T) - 1) * kQuarter];
  }
};

__device__ __forceinline__ u32 word_of_bits(const LaneBytes& bytes, int bit) {
  u32 word = 0;
#pragma unroll
  for (int j = 0; j < 8; ++j) word |= (j >= bit ? bytes[j] << (j - bit) : bytes[j] >> (bit - j)) & kEachByte << j;
  return word;
}

// Register j's bits of such a word, at `bit` of each byte.
__device__ __forceinline__ u32 bits_of_word(u32 word, int j, int bit) {
  return (j >= bit ? word >> (j - bit) : word << (bit - j)) & kEachByte << bit;
}

// The bits of `ones` where the mask is set, and the others' elsewhere.
__device__ __forceinline__ u32 blend(u32 mask, u32 ones, u32 others) { return (ones & mask) | (others & ~mask); }

template <class Arch, class T>
class ExponentEncoder {
 public:
  // Returns false if such a tile does not suit the values.
  __device__ __forceinline__ bool plan(const uint4* rows, int raw_bytes) {
    const uint4* const row = rows + ptx::lane_index() * TileLayout<T>::kPitch;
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
      if (compressed::is_predictable(ptx::redux_add<Arch>(alike_pairs), in_any, T::kDtype)) return false;
      is_short_ = T::kDtype == F16::kDtype && (in_any & 7) == 0;
    }
    own.transpose();
    LaneBytes exponents;
    take_apart(own, exponents);
    choose_code(exponents);
    find_digits(exponents);

    // Most lanes' ranks fit 64 bits, which they keep. The last escape goes in first.
    const int of_lane = ptx::lane_index() == kWarpSize - 1
                            ? compressed::kNoRank
                            : code_.rank_of(code_.top + compressed::kMostAbove - ptx::lane_index());
    rank_bits_ = 0;
    ranks_ = 0;
    add_ranks(row, of_lane);
    const int inclusive = ptx::warp_inclusive_sum(rank_bits_);
    bits_before_ = 8 + inclusive - rank_bits_;
    bytes_ = layout().body_bytes(__shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1));
    return __all_sync(ptx::kFullMask, bytes_ <= compressed::most_packed_bytes(raw_bytes)) != 0;
  }

  [[nodiscard]] __device__ __forceinline__ compressed::TileDescriptor descriptor() const {
    return compressed::TileDescriptor::of_exponents(bytes_, code_.has_zeros);
  }

  // The body overwrites the rows, so long ranks are read again from `input`.
  template <class Input>
  __device__ __forceinline__ void write(const Input& input, u32* body) const {
    const int lane = ptx::lane_index();
    u32* const tail = body + kLayout.words_before_tail();
    u32* const bit_planes = body + bytes_ / 4 - kWarpSize * layout().bit_words;
    __syncwarp();
    body[lane] = low_digits_;
    body[kWarpSize + lane] = high_digits_;
#pragma unroll
    for (int j = 0; j < kLayout.byte_words; ++j) body[(2 + j) * kWarpSize + lane] = bytes_of_rest_[j];
#pragma unroll
    for (int bit = 0; bit < kLayout.bit_words; ++bit) {
      if (!is_short_) bit_planes[bit * kWarpSize + lane] = bits_of_rest_[bit];
    }
#pragma unroll 1
    for (u32* word = tail + lane; word < bit_planes; word += kWarpSize)
      *word = word == tail ? code_.top | (is_short_ ? compressed::ExponentLayout::kShortFlag : 0) : 0;
    __syncwarp();
    if (rank_bits_ <= 64) {
      const auto low = static_cast<u32>(ranks_);
      const auto high = static_cast<u32>(ranks_ >> 32);
      const u32 parts[] = {__funnelshift_l(0, low, bits_before_), __funnelshift_l(low, high, bits_before_),
                           __funnelshift_l(high, 0, bits_before_)};
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (parts[i] != 0) atomicOr(tail + bits_before_ / 32 + i, parts[i]);
      }
    } else {
      int position = bits_before_ - 1;
#pragma unroll 1
      for (u32 left = low_digits_ & high_digits_; left != 0; left &= left - 1) {
        position +=
            1 + code_.rank_of(exponent_in(input.in_global_memory(lane * compressed::kLaneLength + __ffs(left) - 1)));
        atomicOr(tail + position / 32, 1U << position % 32);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr compressed::ExponentLayout kLayout = compressed::ExponentLayout::of(T::kDtype);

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

  // Seven bits of each byte are subtracted without a borrow between them, and the eighth is mended.
  __device__ __forceinline__ void find_digits(const LaneBytes& exponents) {
    const u32 top = code_.top * kEachByte;
    LaneBytes below;
    LaneBytes is_far;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      below[j] = (top | 0x80 * kEachByte) - (exponents[j] & 0x7F * kEachByte);
      const u32 eighth = below[j] ^ top ^ ~exponents[j];
      is_far[j] = ((below[j] & 0x7C * kEachByte) + 0x7C * kEachByte) | eighth;
    }
    u32 far = word_of_bits(is_far, 7);
    // Below so low a top, the highest exponents would wrap around to a digit.
    if (code_.top < compressed::kEscape) {
#pragma unroll
      for (int j = 0; j < 8; ++j) is_far[j] = exponents[j];
      far |= word_of_bits(is_far, 7);
    }
    low_digits_ = word_of_bits(below, 0) | far;
    high_digits_ = word_of_bits(below, 1) | far;
  }

  // Lane i has the rank of the exponent i below the highest that has one, but for the last. All lanes
  // go round as often as the one with most escapes.
  __device__ __forceinline__ void add_ranks(const uint4* row, int rank_of_lane) {
    u32 left = low_digits_ & high_digits_;
    const int of_zero = code_.rank_of(0);
#pragma unroll 1
    for (int rounds = ptx::redux_max<Arch>(__popc(left)); rounds > 0; --rounds) {
      const int index = 31 - __clz(static_cast<int>(left | 1));
      const int exponent = exponent_in(reinterpret_cast<const typename Element<T>::Bits*>(row)[index]);
      const auto distance = static_cast<u32>(code_.top + compressed::kMostAbove - exponent);
      const int rank = __shfl_sync(ptx::kFullMask, rank_of_lane, min(distance, u32{kWarpSize - 1}));
      const int own = distance - (kWarpSize - 1) < 2 ? 2 * static_cast<int>(distance) - 35 + (code_.has_zeros ? 1 : 0)
                                                     : rank;  // The last two.
      const int length = left == 0 ? 0 : (exponent == 0 ? of_zero : own) + 1;
      rank_bits_ += length;
      ranks_ = left == 0 ? ranks_ : (2 * ranks_ + 1) << ((length - 1) & 31);
      left &= ~(1U << index);
    }
  }

  compressed::ExponentCode code_;
  bool is_short_ = false;
  int bytes_;
  u32 low_digits_;
  u32 high_digits_;
  u32 bytes_of_rest_[greater(kLayout.byte_words, 1)];
  u32 bits_of_rest_[greater(kLayout.bit_words, 1)];
  u64 ranks_;
  int rank_bits_;
  int bits_before_;
};

// The set bits of the tail end the ranks. A lane finds the end of the last rank before its own: first the word, by
// the sums of the words' counts, and then the bit.
// Returns its position, or -1 if the tail has another number of ranks than there are escapes.
__device__ __forceinline__ int end_of_earlier_ranks(const u32* tail, int tail_words, u32 escapes) {
  const int lane = ptx::lane_index();
  const int inclusive = ptx::warp_inclusive_sum(__popc(escapes));
  int skipped = inclusive - __popc(escapes);
  int position = 7;
  int found = 0;
#pragma unroll 1
  for (int first = 0; __any_sync(ptx::kFullMask, first < tail_words) != 0; first += kWarpSize) {
    const u32 own = first + lane < tail_words ? tail[first + lane] & (first + lane == 0 ? ~0xFFU : ~0U) : 0;
    const int through = found + ptx::warp_inclusive_sum(__popc(own));
    int word = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      word += __shfl_sync(ptx::kFullMask, through, word + step - 1) < skipped ? step : 0;
    const u32 bits = __shfl_sync(ptx::kFullMask, own, word);
    const int later = __shfl_sync(ptx::kFullMask, through, word) - skipped;
    int bit = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) bit += __popc(bits >> (bit + step)) > later ? step : 0;
    if (skipped > found && later >= 0) position = 32 * (first + word) + bit;
    found = __shfl_sync(ptx::kFullMask, through, kWarpSize - 1);
  }
  return found == __shfl_sync(ptx::kFullMask, inclusive, kWarpSize - 1) ? position : -1;
}

// Decodes the body in `buffer` to rows in the same place. `stored` is the same body in global memory. Returns false if
// it is malformed.
template <class Arch, class T>
__device__ __forceinline__ bool decode_exponents(const compressed::TileDescriptor& descriptor, uint4* buffer,
                                                 const u32* stored) {
  using compressed::ExponentLayout;
  constexpr ExponentLayout kLayout = ExponentLayout::of(T::kDtype);
  const int lane = ptx::lane_index();
  const u32* const body = reinterpret_cast<const u32*>(buffer);
  const u32* const tail = body + kLayout.words_before_tail();
  const bool is_short = T::kDtype == F16::kDtype && (tail[0] & ExponentLayout::kShortFlag) != 0;
  const int tail_words =
      descriptor.body_bytes / 4 - kLayout.words_before_tail() - (is_short ? 0 : kWarpSize * kLayout.bit_words);
  if (__any_sync(ptx::kFullMask, tail_words < 1) != 0) return false;
  const compressed::ExponentCode code{static_cast<int>(tail[0] & (is_short ? 0x7F : 0xFF)),
                                      descriptor.kind != compressed::TileKind::kSteps};
  const u32 low_digits = body[lane];
  const u32 high_digits = body[kWarpSize + lane];
  u32 left = low_digits & high_digits;

  int position = end_of_earlier_ranks(tail, tail_words, left);
  if (__any_sync(ptx::kFullMask, position < 0) != 0) return false;

  // An escape's exponent is 0 at first.
  LaneRow<T> own;
  u32 planes[greater(kLayout.bit_words, 1)];
#pragma unroll
  for (int bit = 0; bit < kLayout.bit_words; ++bit)
    planes[bit] = is_short ? 0 : tail[tail_words + bit * kWarpSize + lane];
  constexpr u32 kExponentMask = (1 << kLayout.exponent_bits) - 1;
  const u32 of_digits =
      (code.top & kExponentMask) | ((code.top - 1) & kExponentMask) << 8 | ((code.top - 2) & kExponentMask) << 16;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const u32 digits = bits_of_word(low_digits, j, 0) | bits_of_word(high_digits, j, 1);
    const u32 exponents = __byte_perm(of_digits, 0, __byte_perm(digits | digits >> 4, 0, 0x20));
    u32 lows = 0;
#pragma unroll
    for (int bit = 0; bit < kLayout.bit_words; ++bit)
      lows |= bits_of_word(planes[bit], j, sizeof(T) == 1 && bit == kLayout.mantissa_bits ? 7 : bit);
    const u32 rest = sizeof(T) == 2 ? body[(2 + j) * kWarpSize + lane] : 0;
    if constexpr (T::kDtype == Bf16::kDtype) {
      own.high(j) = blend(0x80 * kEachByte, rest, exponents >> 1);
      own.low(j) = blend(0x80 * kEachByte, exponents << 7, rest);
    } else if constexpr (sizeof(T) == 2) {
      own.high(j) = (rest & 0x80 * kEachByte) | exponents << 2 | (rest >> 5 & 3 * kEachByte);
      own.low(j) = (rest << 3 & 0xF8 * kEachByte) | lows;
    } else {
      own.low(j) = exponents << kLayout.mantissa_bits | lows;
    }
  }
  own.transpose();

  // The rows overwrite the tail, so a lane keeps its next two words, and reads any more from global memory.
  int word = position / 32;
  u32 current = tail[word] & ~1U << position % 32;
  u32 next = tail[word + 1];
  __syncwarp();
  uint4* const row = buffer + lane * TileLayout<T>::kPitch;
#pragma unroll
  for (int i = 0; i < TileLayout<T>::kRowVectors; ++i)
    row[i] = {own.words[4 * i], own.words[4 * i + 1], own.words[4 * i + 2], own.words[4 * i + 3]};
  const u32 of_lane = (code.exponent_of(lane) & kExponentMask) << kLayout.mantissa_bits;
  const u32* const stored_tail = stored + kLayout.words_before_tail();
#pragma unroll 1
  for (int rounds = ptx::redux_max<Arch>(__popc(left)); rounds > 0; --rounds) {
    if (current == 0) {
      current = next;
      next = stored_tail[min(++word + 1, tail_words - 1)];
    }
    // Only a rank's low five bits count, so the word that it ends in does not.
    const int end = __ffs(static_cast<int>(current)) - 1;
    const u32 exponent = __shfl_sync(ptx::kFullMask, of_lane, end - position - 1);
    position = end;
    current &= current - 1;
    if (left != 0) reinterpret_cast<typename Element<T>::Bits*>(row)[__ffs(static_cast<int>(left)) - 1] |= exponent;
    left &= left - 1;
  }
  __syncwarp();
  return true;
}

}  // namespace kernlet::kernels
