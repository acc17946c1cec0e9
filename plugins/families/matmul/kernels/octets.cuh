// Loads and stores of eight neighbouring values, whose type is known only at run time.
#pragma once

#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/pairs.cuh"

namespace kernlet::kernels {

constexpr int kOctet = 8;

struct Octet {
  float of[kOctet];
};

// The bytes of an octet. A 16-bit type has only the first chunk.
struct StoredOctet {
  uint4 chunks[2];

  // `from` is aligned to 16 bytes.
  static __device__ __forceinline__ StoredOctet load(const u8* from, int dtype) {
    return {{ptx::ld_global_v4_or_zero(from, true), ptx::ld_global_v4_or_zero(from + 16, dtype == F32::kDtype)}};
  }

  [[nodiscard]] __device__ __forceinline__ Octet widen(int dtype) const {
    const u32 words[] = {chunks[0].x, chunks[0].y, chunks[0].z, chunks[0].w,
                         chunks[1].x, chunks[1].y, chunks[1].z, chunks[1].w};
    return with_float_type(dtype, [&]<class T>(T) {
      Octet values;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if constexpr (sizeof(T) == 4) {
          values.of[i] = float_from_bits(words[i]);
        } else {
          values.of[i] = T{static_cast<u16>(words[i / 2] >> (i % 2 * 16))}.widen();
        }
      }
      return values;
    });
  }
};

template <class Arch, class T>
__device__ __forceinline__ uint4 narrow_octet(const Octet& values) {
  const auto pair = [&](int i) { return ptx::cvt_rn_x2<Arch, T>(values.of[2 * i], values.of[2 * i + 1]); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

__device__ __forceinline__ int value_bytes(int dtype) { return dtype == F32::kDtype ? 4 : 2; }

// Reads at most `count` values from `first` on, at any alignment. The others are 0.
__device__ __forceinline__ Octet load_octet(const void* data, int dtype, i64 first, i64 count) {
  const u8* from = static_cast<const u8*>(data) + first * value_bytes(dtype);
  if (count >= kOctet && reinterpret_cast<u64>(from) % 16 == 0) return StoredOctet::load(from, dtype).widen(dtype);
  const int bytes = static_cast<int>(lesser<i64>(count, kOctet)) * value_bytes(dtype);
  return StoredOctet{{ptx::load_bytes(from, min(bytes, 16)), ptx::load_bytes(from + 16, bytes - 16)}}.widen(dtype);
}

// Writes at most `count` values.
template <class Arch>
__device__ __forceinline__ void store_octet(void* data, int dtype, i64 first, i64 count, const Octet& values) {
  u8* to = static_cast<u8*>(data) + first * value_bytes(dtype);
  if (count < kOctet || reinterpret_cast<u64>(to) % 16 != 0) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) store_float(to, dtype, i, values.of[i]);
    }
  } else if (dtype == F32::kDtype) {
    reinterpret_cast<float4*>(to)[0] = {values.of[0], values.of[1], values.of[2], values.of[3]};
    reinterpret_cast<float4*>(to)[1] = {values.of[4], values.of[5], values.of[6], values.of[7]};
  } else {
    *reinterpret_cast<uint4*>(to) =
        dtype == F16::kDtype ? narrow_octet<Arch, F16>(values) : narrow_octet<Arch, Bf16>(values);
  }
}

}  // namespace kernlet::kernels
