// A few bytes of codes, held in little-endian words. On a GPU, every index must be known when compiling.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

constexpr u32 kEachByte = 0x01010101;

// Gives each of the four lowest fields of kBits its own byte. The bits above them must be zero.
template <int kBits>
KL_PORTABLE u32 spread_fields(u32 four) {
  if constexpr (kBits == 1) {
    return (four * 0x00204081U) & kEachByte;
  } else {
    const u32 pairs = (four | four << (16 - 2 * kBits)) & (((1U << 2 * kBits) - 1) * 0x00010001U);
    return (pairs | pairs << (8 - kBits)) & (((1U << kBits) - 1) * kEachByte);
  }
}

template <int kBytes>
struct Packed {
  static constexpr int kWords = kBytes / 4;
  u32 words[kWords];

  // `from` is aligned to kAlignment: 1, 2, 4, or 16 in global memory.
  template <int kAlignment>
  static KL_PORTABLE Packed load(const u8* from) {
    Packed packed{};
#ifdef __CUDA_ARCH__
    if constexpr (kAlignment == 16) {
      KL_UNROLL
      for (int i = 0; i < kWords; i += 4) {
        const uint4 four = __ldg(reinterpret_cast<const uint4*>(from) + i / 4);
        packed.words[i] = four.x;
        packed.words[i + 1] = four.y;
        packed.words[i + 2] = four.z;
        packed.words[i + 3] = four.w;
      }
    } else if constexpr (kAlignment == 4) {
      KL_UNROLL
      for (int i = 0; i < kWords; ++i) packed.words[i] = reinterpret_cast<const u32*>(from)[i];
    } else if constexpr (kAlignment == 2) {
      KL_UNROLL
      for (int i = 0; i < kBytes; i += 2) packed.put(i, 0, *reinterpret_cast<const u16*>(from + i));
    } else {
      KL_UNROLL
      for (int i = 0; i < kBytes; ++i) packed.put(i, 0, from[i]);
    }
#else
    __builtin_memcpy(packed.words, from, kBytes);
#endif
    return packed;
  }

  // Loads the first `count` bytes, at any alignment. The rest are zero.
  static KL_PORTABLE Packed load(const u8* from, int count) {
    if (moves_at_once(from, count)) return load<kVectorBytes>(from);
    Packed packed{};
    KL_UNROLL
    for (int i = 0; i < kBytes; ++i) {
      if (i < count) packed.put(i, 0, from[i]);
    }
    return packed;
  }

  KL_PORTABLE void store(u8* to, int count) const {
    if (moves_at_once(to, count)) {
#ifdef __CUDA_ARCH__
      KL_UNROLL
      for (int i = 0; i < kWords; i += kVectorBytes / 4) {
        if constexpr (kVectorBytes == 16) {
          reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
        } else {
          reinterpret_cast<u32*>(to)[i] = words[i];
        }
      }
#else
      __builtin_memcpy(to, words, kBytes);
#endif
      return;
    }
    KL_UNROLL
    for (int i = 0; i < kBytes; ++i) {
      if (i < count) to[i] = static_cast<u8>(byte(i));
    }
  }

  [[nodiscard]] KL_PORTABLE u32 byte(int index) const {
#ifdef __CUDA_ARCH__
    return (words[index / 4] >> (8 * (index % 4))) & 255;
#else
    return reinterpret_cast<const u8*>(words)[index];  // Loops over this become vector code.
#endif
  }

  [[nodiscard]] KL_PORTABLE u32 nibble(int index) const { return (byte(index / 2) >> (4 * (index % 2))) & 15; }

  // Reads the bytes as one stream, lowest bit first. `width` is below 32.
  [[nodiscard]] KL_PORTABLE u32 bits(int first, int width) const {
    const u32 low = words[first / 32] >> (first % 32);
    const u32 high = crosses_words(first, width) ? words[first / 32 + 1] << (32 - first % 32) : 0;
    return (low | high) & ((1U << width) - 1);
  }

  // Writes a field of that stream, whose bits are still zero.
  KL_PORTABLE void put_bits(int first, int width, u32 value) {
    words[first / 32] += value << (first % 32);
    if (crosses_words(first, width)) words[first / 32 + 1] += value >> (32 - first % 32);
  }

  // Gives each field of that stream its own byte.
  template <int kBits>
  [[nodiscard]] KL_PORTABLE Packed<kBytes * 8 / kBits> spread() const {
    Packed<kBytes * 8 / kBits> bytes;
    KL_UNROLL
    for (int i = 0; i < bytes.kWords; ++i) bytes.words[i] = spread_fields<kBits>(bits(4 * kBits * i, 4 * kBits));
    return bytes;
  }

  // Writes a value into bits that are still zero.
  KL_PORTABLE void put(int byte_index, int bit, u32 value) {
    words[byte_index / 4] += value << (8 * (byte_index % 4) + bit);
  }

  // Extracts from each byte the `width` bits from `bit` up.
  [[nodiscard]] KL_PORTABLE Packed fields(int bit, int width) const {
    Packed result;
    KL_UNROLL
    for (int i = 0; i < kWords; ++i) result.words[i] = (words[i] >> bit) & (((1U << width) - 1) * kEachByte);
    return result;
  }

  // Puts each byte of `high` above the lowest `bit` bits of this one's.
  [[nodiscard]] KL_PORTABLE Packed joined(const Packed& high, int bit) const {
    Packed result;
    KL_UNROLL
    for (int i = 0; i < kWords; ++i) result.words[i] = words[i] | high.words[i] << bit;
    return result;
  }

 private:
  static constexpr int kVectorBytes = kBytes % 16 == 0 ? 16 : 4;

  static KL_PORTABLE bool crosses_words(int first, int width) {
    return first % 32 + width > 32 && first / 32 + 1 < kWords;
  }

  static KL_PORTABLE bool moves_at_once([[maybe_unused]] const u8* data, int count) {
#ifdef __CUDA_ARCH__
    if (reinterpret_cast<u64>(data) % kVectorBytes != 0) return false;
#endif
    return count == kBytes;
  }
};

}  // namespace kernlet
