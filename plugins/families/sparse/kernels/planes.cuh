// Accumulators for the mma of dense tiles, on its 16-row side (M), with a band's vectors, on its 8-column side (N).
//
// Integers of every width go through the 8-bit mma. A 16-bit value is two planes of bytes, of which only the high
// one has the sign. A 4-bit value stands in the high half of a byte, where it keeps its sign and counts 16 times
// too much.
#pragma once

#include "plugins/families/sparse/kernels/layout.hpp"
#include "plugins/kernels/ptx/mma.cuh"

namespace kernlet::kernels {

// The even or the odd bytes of two words.
__device__ __forceinline__ u32 plane_of(u32 first, u32 second, int plane) {
  return __byte_perm(first, second, plane == 0 ? 0x6420 : 0x7531);
}

// The low or the high nibble of each byte, moved to the byte's high half.
__device__ __forceinline__ u32 raised_nibbles(u32 word, int half) {
  return (half == 0 ? word << 4 : word) & 0xF0F0F0F0;
}

// Widens four 4-bit values to bytes. A sign bit times 30 is 0xF0, which extends it.
__device__ __forceinline__ u32 widen_nibbles(u32 nibbles, bool is_signed) {
  const u32 bytes = __byte_perm(nibbles & 0x0F0F, nibbles >> 4 & 0x0F0F, 0x5140);
  return is_signed ? bytes | (bytes & 0x08080808) * 30 : bytes;
}

// Converts the signed nibble at the bottom of each half to T. The XOR makes it 8 more, and sets the magic number.
template <class T>
__device__ __forceinline__ u32 floats_of_nibbles(u32 bits) {
  constexpr u32 kEight = ptx::kMagic<T> + 8 * ptx::kEachHalf;
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(bits) : "r"(15 * ptx::kEachHalf), "r"(kEight));
  return ptx::add_x2<T>(bits, kEight | ptx::kSignBits);
}

// Converts eight integers of 4 or 8 bits to T, which holds them exactly.
template <class T>
__device__ __forceinline__ uint4 floats_of_integers(uint2 packed, int dtype) {
  const bool is_signed = sparse::is_signed(dtype);
  if (sparse::bits_in(dtype) == 4)
    packed = {widen_nibbles(packed.x, is_signed), widen_nibbles(packed.x >> 16, is_signed)};
  // An unsigned byte is read as 128 less.
  const u32 flip = is_signed ? 0 : 0x8080;
  const u32 offset = is_signed ? 0 : T::from(128).bits * ptx::kEachHalf;
  const auto pair = [&](u32 bytes) { return ptx::add_x2<T>(ptx::dequant_s8<T>(bytes ^ flip), offset); };
  return {pair(packed.x), pair(packed.x >> 16), pair(packed.y), pair(packed.y >> 16)};
}

// Calls `visit` with the two operands' signedness as template arguments. Floats have one case.
template <class T, class Visit>
__device__ __forceinline__ void with_signs(bool first, bool second, const Visit& visit) {
  if constexpr (!sparse::is_integer(T::kDtype)) {
    visit.template operator()<true, true>();
  } else if (first) {
    second ? visit.template operator()<true, true>() : visit.template operator()<true, false>();
  } else {
    second ? visit.template operator()<false, true>() : visit.template operator()<false, false>();
  }
}

template <class Arch, class Vectors, class Dense, int kTiles>
class PlaneAccumulators {
 public:
  using Acc = AccumulatorOf<Vectors, Dense>;
  using DenseTiles = uint4[kTiles][kPlanes<Dense>];
  using VectorTile = uint2[kPlanes<Vectors>];

  __device__ __forceinline__ PlaneAccumulators(int vector_type, int dense_type)
      : vector_type_(vector_type), dense_type_(dense_type) {
#pragma unroll
    for (int i = 0; i < kTiles * kPairs; ++i) acc_[i] = {0, 0, 0, 0};
  }

  __device__ __forceinline__ void mma(const DenseTiles& dense, const VectorTile& vectors) {
    with_signs<Dense>(sparse::is_signed(dense_type_), sparse::is_signed(vector_type_),
                      [&]<bool kDenseSign, bool kVectorSign> { mma_pair<0, kDenseSign, kVectorSign>(dense, vectors); });
  }

  // The same, for a caller that has told the signs apart outside its loop.
  template <bool kDenseSign, bool kVectorSign>
  __device__ __forceinline__ void mma_with(const DenseTiles& dense, const VectorTile& vectors) {
    mma_pair<0, kDenseSign, kVectorSign>(dense, vectors);
  }

  // These two pass a lane's floats through shared memory, where they are a warp's width apart.
  __device__ __forceinline__ void store(float4* to, float factor) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      to[i * kWarpSize] = {acc_[i].x * factor, acc_[i].y * factor, acc_[i].z * factor, acc_[i].w * factor};
  }
  __device__ __forceinline__ void add(const float4* from) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const float4 other = from[i * kWarpSize];
      acc_[i] = {acc_[i].x + other.x, acc_[i].y + other.y, acc_[i].z + other.z, acc_[i].w + other.w};
    }
  }

  // Element `i` of a tile's accumulator fragment, with the planes added up.
  [[nodiscard]] __device__ __forceinline__ Acc at(int tile, int i) const {
    const auto element = [&](int pair) {
      const float4& acc = acc_[tile * kPairs + pair];
      return i == 0 ? acc.x : i == 1 ? acc.y : i == 2 ? acc.z : acc.w;
    };
    if constexpr (sparse::kIsExact<Acc>) {
      Acc sum = 0;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair)
        sum += static_cast<int>(bits_of(element(pair))) *
               (Acc{1} << 8 * (pair / kPlanes<Vectors> + pair % kPlanes<Vectors>));
      // Each 4-bit operand was 16 times too large.
      return sum >> ((sparse::bits_in(vector_type_) & 4) + (sparse::bits_in(Dense::kDtype) & 4));
    } else {
      return element(0);
    }
  }

 private:
  // Each pair of planes has accumulators of its own.
  static constexpr int kPairs = kPlanes<Dense> * kPlanes<Vectors>;

  template <int kPair, bool kDenseSign, bool kVectorSign>
  __device__ __forceinline__ void mma_pair(const DenseTiles& dense, const VectorTile& vectors) {
    constexpr int kOfDense = kPair / kPlanes<Vectors>;
    constexpr int kOfVectors = kPair % kPlanes<Vectors>;
    const uint2 right = vectors[kOfVectors];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float4& acc = acc_[tile * kPairs + kPair];
      if constexpr (sparse::kIsExact<Acc>) {
        ptx::mma_int8<Arch, kDenseSign && kOfDense == kPlanes<Dense> - 1,
                      kVectorSign && kOfVectors == kPlanes<Vectors> - 1>(acc, dense[tile][kOfDense], right.x, right.y);
      } else {
        ptx::mma<Arch, Dense>(acc, dense[tile][0], right.x, right.y);
      }
    }
    if constexpr (kPair + 1 < kPairs) mma_pair<kPair + 1, kDenseSign, kVectorSign>(dense, vectors);
  }

  float4 acc_[kTiles * kPairs];  // For integers these hold the bits of int32.
  int vector_type_;
  int dense_type_;
};

}  // namespace kernlet::kernels
