// Moves a tile between global memory, the warp's rows in shared memory, and the lanes' registers.
#pragma once

#include "plugins/families/compress/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <class T>
struct TileTypes {
  using Real = typename Element<T>::Real;
  using Bits = typename Element<T>::Bits;
  using Integer = typename Precision<Real>::Integer;
  static constexpr int kVectorLength = 16 / sizeof(T);

  static __device__ __forceinline__ Real widen(Integer bits) {
    if constexpr (sizeof(T) == 2) {
      return T{static_cast<u16>(bits)}.widen();
    } else {
      return real_from_bits(bits);
    }
  }

  // For `join`, an element lies this many bits up in its integer. A bf16 is then where its float has it.
  static constexpr int kPlace = T::kDtype == Bf16::kDtype ? 16 : 0;

  // A value's bits as `join` takes them. The type must hold the value exactly.
  static __device__ __forceinline__ Integer placed(Real value) {
    if constexpr (T::kDtype == F16::kDtype) {
      return F16::from(value).bits;
    } else {
      return bits_of(value);
    }
  }

  static __device__ __forceinline__ void split(uint4 vector, Integer* elements) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < kVectorLength; ++i) {
      if constexpr (sizeof(T) == 2) elements[i] = i % 2 == 0 ? words[i / 2] & 0xFFFF : words[i / 2] >> 16;
      if constexpr (sizeof(T) == 4) elements[i] = words[i];
      if constexpr (sizeof(T) == 8) elements[i] = words[2 * i] | u64{words[2 * i + 1]} << 32;
    }
  }

  static __device__ __forceinline__ uint4 join(const Integer* elements) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2)
        words[i] = __byte_perm(elements[2 * i], elements[2 * i + 1], kPlace == 0 ? 0x5410 : 0x7632);
      if constexpr (sizeof(T) == 4) words[i] = elements[i];
      if constexpr (sizeof(T) == 8) words[i] = static_cast<u32>(elements[i / 2] >> 32 * (i % 2));
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

__device__ __forceinline__ bool is_vector_aligned(const void* data) { return reinterpret_cast<u64>(data) % 16 == 0; }

// Where element `index` of a tile is, in rows that are `pitch` vectors apart.
template <class Bits>
__device__ __forceinline__ Bits& element_in_rows(uint4* rows, int pitch, u32 index) {
  return reinterpret_cast<Bits*>(rows + index / compressed::kLaneLength * pitch)[index % compressed::kLaneLength];
}

// A tile to encode. A short one repeats its last value.
template <class Arch, class T, bool kHasRows>
class TileInput {
 public:
  using Types = TileTypes<T>;
  using Bits = typename Types::Bits;
  using Integer = typename Types::Integer;

  __device__ __forceinline__ TileInput(const Bits* values, int count, uint4* rows)
      : values_(values), count_(count), rows_(rows) {}

  // Starts the copy into the padded rows, by cp.async if the tile is whole and aligned.
  __device__ __forceinline__ void start_rows() const {
    if constexpr (kHasRows) {
      if (count_ == compressed::kTileLength && is_vector_aligned(values_)) {
#pragma unroll
        for (int round = 0; round < Layout::kRowVectors; ++round) {
          const u32 vector = round * kWarpSize + ptx::lane_index();
          ptx::cp_async_cg_16<Arch>(rows_ + vector + vector / Layout::kRowVectors,
                                    reinterpret_cast<const uint4*>(values_) + vector, true);
        }
      } else {
#pragma unroll 8
        for (int index = ptx::lane_index(); index < compressed::kTileLength; index += kWarpSize) {
          element_in_rows<Bits>(rows_, Layout::kPitch, index) = in_global_memory(index);
        }
      }
    }
  }

  // Waits for every tile that the warp has started.
  static __device__ __forceinline__ void wait_for_rows() {
    ptx::cp_async_commit_group<Arch>();
    ptx::cp_async_wait_group<Arch, 0>();
    __syncwarp();
  }

  // Calls `visit(i, bits)` for the lane's values in order.
  template <class Visit>
  __device__ __forceinline__ void for_each_of_lane(const Visit& visit) const {
#pragma unroll
    for (int vector = 0; vector < Layout::kRowVectors; ++vector) {
      Integer elements[Types::kVectorLength];
      if constexpr (kHasRows) Types::split(rows_[ptx::lane_index() * Layout::kPitch + vector], elements);
#pragma unroll
      for (int i = 0; i < Types::kVectorLength; ++i) {
        const int own = vector * Types::kVectorLength + i;
        visit(own, kHasRows ? elements[i] : of_lane(own));
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Integer of_lane(int i) const {
    return at(ptx::lane_index() * compressed::kLaneLength + i);
  }

  // This read also works once a body has overwritten the rows.
  [[nodiscard]] __device__ __forceinline__ Bits in_global_memory(int index) const {
    return values_[min(index, count_ - 1)];
  }

  [[nodiscard]] __device__ __forceinline__ u32 raw_word(int word) const {
    if constexpr (sizeof(T) == 1) {
      u32 bytes = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) bytes |= 4 * word + i < count_ ? at(4 * word + i) << 8 * i : 0;
      return bytes;
    }
    if constexpr (sizeof(T) == 2) return at(2 * word) | (2 * word + 1 < count_ ? at(2 * word + 1) << 16 : 0);
    if constexpr (sizeof(T) == 4) return at(word);
    if constexpr (sizeof(T) == 8) return static_cast<u32>(at(word / 2) >> 32 * (word % 2));
  }

  [[nodiscard]] __device__ __forceinline__ int raw_bytes() const { return (count_ * int{sizeof(T)} + 3) & ~3; }

 private:
  using Layout = TileLayout<T>;

  [[nodiscard]] __device__ __forceinline__ Integer at(int index) const {
    return kHasRows ? element_in_rows<Bits>(rows_, Layout::kPitch, index) : in_global_memory(index);
  }

  const Bits* values_;
  int count_;
  uint4* rows_;
};

// Writes elements [begin, end) of the tile in `rows`. `to` is where its element 0 would go.
template <class T>
__device__ __forceinline__ void write_rows(uint4* rows, int pitch, int begin, int end, typename Element<T>::Bits* to) {
  constexpr int kRowVectors = TileLayout<T>::kRowVectors;
  if (end - begin == compressed::kTileLength && is_vector_aligned(to)) {
#pragma unroll
    for (int round = 0; round < kRowVectors; ++round) {
      const u32 vector = round * kWarpSize + ptx::lane_index();
      reinterpret_cast<uint4*>(to)[vector] = rows[vector / kRowVectors * pitch + vector % kRowVectors];
    }
    return;
  }
#pragma unroll 4
  for (int index = begin + ptx::lane_index(); index < end; index += kWarpSize) {
    to[index] = element_in_rows<typename Element<T>::Bits>(rows, pitch, index);
  }
}

}  // namespace kernlet::kernels
