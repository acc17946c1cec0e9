// A warp decodes a tile of weights. Its planes go from global memory straight to the lanes.
#pragma once

#include "plugins/families/compress/kernels/exponent_tile.cuh"

namespace kernlet::kernels {

template <class Arch, class T>
class ExponentDecoder {
 public:
  // `buffer` holds the lanes' exponents as planes, two words of ones, and the tail. In the end it holds the tile's
  // rows.
  __device__ __forceinline__ explicit ExponentDecoder(uint4* buffer)
      : buffer_(buffer),
        exponents_(reinterpret_cast<u32*>(buffer) + ptx::lane_index()),
        tail_(reinterpret_cast<u32*>(buffer) + kTailWord) {}

  // The body starts at word `first` of its chunk, and is added to the lane's `checksum`. Returns false if it is
  // malformed.
  __device__ __forceinline__ bool decode(const compressed::TileDescriptor& descriptor, const u32* chunk, int first,
                                         u32& checksum) {
    if (!fetch(descriptor, chunk + first, first, checksum)) return false;
    const int end = end_of_own_ranks();
    if (__any_sync(ptx::kFullMask, end < 0) != 0) return false;
    write_digits();
    write_escapes(end);
    write_rows();
    return true;
  }

 private:
  using Layout = compressed::ExponentLayout;
  static constexpr Layout kLayout = Layout::of(T::kDtype);
  static constexpr int kTailWord = 8 * kWarpSize + 2;
  static constexpr u32 kExponentMask = (1 << kLayout.exponent_bits) - 1;

  __device__ __forceinline__ bool fetch(const compressed::TileDescriptor& descriptor, const u32* body, int first,
                                        u32& checksum) {
    constexpr int kTailAt = kLayout.words_before_tail();
    const int lane = ptx::lane_index();
    __builtin_assume(__isGlobal(body) != 0);
    const int later_words = descriptor.body_bytes / 4 - kTailAt;
    if (__any_sync(ptx::kFullMask, later_words < 1) != 0) return false;
    const auto checked = [&](int at) {
      const u32 word = body[at];
      checksum += compressed::checksum_term(word, first + at);
      return word;
    };
    u32 of_tail = lane < later_words ? body[kTailAt + lane] : 0;
    low_digits_ = checked(lane);
    high_digits_ = checked(kWarpSize + lane);
#pragma unroll
    for (int j = 0; j < kLayout.byte_words; ++j) bytes_of_rest_[j] = checked((2 + j) * kWarpSize + lane);

    const u32 top = __shfl_sync(ptx::kFullMask, of_tail, 0) & 0xFF;
    const bool is_short = T::kDtype == F16::kDtype && (top & Layout::kShortFlag) != 0;
    code_ = {static_cast<int>(is_short ? top - Layout::kShortFlag : top),
             descriptor.kind != compressed::TileKind::kSteps};
    tail_words_ = later_words - (is_short ? 0 : kWarpSize * kLayout.bit_words);
    if (kLayout.bit_words != 0 && __any_sync(ptx::kFullMask, tail_words_ < 1) != 0) return false;
#pragma unroll
    for (int bit = 0; bit < kLayout.bit_words; ++bit)
      bits_of_rest_[bit] = is_short ? 0 : checked(kTailAt + tail_words_ + bit * kWarpSize + lane);
    if (lane < 2) tail_[lane - 2] = ~0U;
    // In place of `top`, one bit marks where the first rank starts.
#pragma unroll 1
    for (int i = lane; i < tail_words_; i += kWarpSize) {
      checksum += compressed::checksum_term(of_tail, first + kTailAt + i);
      tail_[i] = i == 0 ? (of_tail & ~0xFFU) | 0x80 : of_tail;
      if (i + kWarpSize < tail_words_) of_tail = body[kTailAt + i + kWarpSize];
    }
    __syncwarp();
    return true;
  }

  // The set bits of the tail end the ranks. A lane finds the end of its last one: first the word, by the sums of the
  // words' counts, and then the bit. Returns its position, or -1 if the tail has a word of zeros, or another number of
  // ranks than there are escapes.
  [[nodiscard]] __device__ __forceinline__ int end_of_own_ranks() const {
    const int lane = ptx::lane_index();
    const int wanted = 1 + ptx::warp_inclusive_sum(__popc(low_digits_ & high_digits_));
    int position = 0;
    int found = 0;
    bool has_gap = false;
#pragma unroll 1
    for (int first = 0; __any_sync(ptx::kFullMask, first < tail_words_) != 0; first += kWarpSize) {
      const u32 own = first + lane < tail_words_ ? tail_[first + lane] : 0;
      has_gap |= first + lane < tail_words_ && own == 0;
      const int through = found + ptx::warp_inclusive_sum(__popc(own));
      int word = 0;
#pragma unroll
      for (int step = kWarpSize / 2; step > 0; step /= 2)
        word += __shfl_sync(ptx::kFullMask, through, word + step - 1) < wanted ? step : 0;
      const u32 bits = __shfl_sync(ptx::kFullMask, own, word);
      const int later = __shfl_sync(ptx::kFullMask, through, word) - wanted;
      int bit = 0;
#pragma unroll
      for (int step = 16; step > 0; step /= 2) bit += __popc(bits >> (bit + step)) > later ? step : 0;
      if (wanted > found && later >= 0) position = 32 * (first + word) + bit;
      found = __shfl_sync(ptx::kFullMask, through, kWarpSize - 1);
    }
    return found == __shfl_sync(ptx::kFullMask, wanted, kWarpSize - 1) && !has_gap ? position : -1;
  }

  // Seven bits of each byte are subtracted without a borrow between them, and the eighth is mended.
  __device__ __forceinline__ void write_digits() const {
    const u32 top = code_.top * kEachByte;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const u32 below = (top | 0x80 * kEachByte) - (bits_of_word(low_digits_, j, 0) | bits_of_word(high_digits_, j, 1));
      exponents_[j * kWarpSize] = (below ^ (~top & 0x80 * kEachByte)) & kExponentMask * kEachByte;
    }
  }

  // A lane walks back from its last escape, and all go round as often as the one with most. Lane i has the exponent of
  // a code of length i. Only a length's low five bits count, so the word that a code ends in does not. A lane
  // that has finished reads on, at worst into the words of ones.
  __device__ __forceinline__ void write_escapes(int end) const {
    const u32 of_length = code_.exponent_of((ptx::lane_index() - 1) & 31) & kExponentMask;
    u8* const planes = reinterpret_cast<u8*>(buffer_);
    u32 word = 4 * (kTailWord + static_cast<u32>(end) / 32);  // In bytes from the planes' start.
    const auto bits_at = [&](u32 at) { return *reinterpret_cast<const u32*>(planes + at); };
    u32 bits = bits_at(word) & ((1U << end % 32) - 1);
    u32 left = low_digits_ & high_digits_;
    if (bits == 0) bits = bits_at(word -= 4);
#pragma unroll 1
    for (int rounds = ptx::redux_max<Arch>(__popc(left)); rounds > 0; rounds -= 2) {
#pragma unroll
      for (int round = 0; round < 2; ++round) {
        const int start = ptx::bit_width(bits) - 1;
        const u32 exponent = __shfl_sync(ptx::kFullMask, of_length, end - start);
        end = start;
        bits ^= __funnelshift_lc(0, 1, start);
        if (bits == 0) bits = bits_at(word -= 4);
        const u32 index = ptx::bit_width(left) - 1;
        // Value i is byte i / 8 of plane i % 8.
        if (left != 0) planes[(index * 0x401 >> 3 & 0x383) | 4 * ptx::lane_index()] = exponent;
        left ^= __funnelshift_lc(0, 1, index);
      }
    }
  }

  __device__ __forceinline__ void write_rows() const {
    LaneRow<T> own;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const u32 exponents = exponents_[j * kWarpSize];
      u32 lows = 0;
#pragma unroll
      for (int bit = 0; bit < kLayout.bit_words; ++bit)
        lows |= bits_of_word(bits_of_rest_[bit], j, sizeof(T) == 1 && bit == kLayout.mantissa_bits ? 7 : bit);
      const u32 rest = bytes_of_rest_[sizeof(T) == 2 ? j : 0];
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
    __syncwarp();
    uint4* const row = buffer_ + ptx::lane_index() * TileLayout<T>::kPitch;
#pragma unroll
    for (int i = 0; i < TileLayout<T>::kRowVectors; ++i)
      row[i] = {own.words[4 * i], own.words[4 * i + 1], own.words[4 * i + 2], own.words[4 * i + 3]};
    __syncwarp();
  }

  uint4* buffer_;
  u32* exponents_;
  u32* tail_;
  compressed::ExponentCode code_;
  int tail_words_;
  u32 low_digits_;
  u32 high_digits_;
  u32 bytes_of_rest_[greater(kLayout.byte_words, 1)] = {};
  u32 bits_of_rest_[greater(kLayout.bit_words, 1)];
};

}  // namespace kernlet::kernels
