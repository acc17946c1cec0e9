// The 16 bytes of dense values that a thread moves at once, and the word of 4-bit codes that goes with them.
#pragma once

#include "core/formats/floats.hpp"
#include "plugins/kernels/quantize/arguments.hpp"

namespace kernlet::kernels {

template <class T>
union Run {
  static constexpr int kLength = kRunBytes / sizeof(T);
  uint4 vector;
  u32 words[4];
  T values[kLength];
};

// `first` is the run's first value. The slow forms serve the tensor's last run, and unaligned tensors.
template <int kLength>
__device__ __forceinline__ u32 load_codes(const Weights& q, i64 first, bool fast) {
  const u8* from = q.part<u8>(kCodes) + (first >> 1);
  if (fast) return kLength == 8 ? __ldg(reinterpret_cast<const u32*>(from)) : __ldg(reinterpret_cast<const u16*>(from));
  u32 word = 0;
#pragma unroll 1
  for (int i = 0; i < kLength / 2 && first + 2 * i < q.count; ++i) word |= from[i] << (8 * i);
  return word;
}

template <int kLength>
__device__ __forceinline__ void store_codes(const Weights& q, i64 first, bool fast, u32 word) {
  u8* to = q.part<u8>(kCodes) + (first >> 1);
  if (!fast) {
#pragma unroll 1
    for (int i = 0; i < kLength / 2 && first + 2 * i < q.count; ++i) to[i] = static_cast<u8>(word >> (8 * i));
  } else if constexpr (kLength == 8) {
    *reinterpret_cast<u32*>(to) = word;
  } else {
    *reinterpret_cast<u16*>(to) = static_cast<u16>(word);
  }
}

}  // namespace kernlet::kernels
