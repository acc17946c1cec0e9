// Faster ways to a value's code, with the same result as the format's own `encode`. The whole thread block must
// construct a coder, since some fill tables in shared memory.
#pragma once

#include "core/formats/table4.hpp"
#include "plugins/families/quantize/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/warp.cuh"

namespace kernlet::kernels {

template <class Format>
struct Coder {
  __device__ __forceinline__ explicit Coder(const QuantizeArguments& /*a*/) {}
  __device__ __forceinline__ u32 operator()(const Scaling& scaling, float value) const {
    return Format::encode(scaling, nullptr, value);
  }
};

// [kLowest, 1] is cut into cells, each too narrow to hold two of a 4-bit format's thresholds. One lookup and one
// comparison then count the thresholds below a value.
template <class Format, int kLowest, int kCellsPerUnit>
class Cells {
 public:
  // `code_of` turns a count into a code.
  template <class CodeOf>
  __device__ __forceinline__ explicit Cells(const CodeOf& code_of) {
    static_assert(thresholds_are_far_apart(), "a cell would hold two thresholds");
    __shared__ Cell cells[kWarpSize];
    cells_ = cells;
    if (threadIdx.x < kWarpSize) {
      constexpr Levels kThresholds = Format::thresholds();
      const float lower_edge = static_cast<float>(threadIdx.x) / kCellsPerUnit + kLowest - kReach;
      u32 count = 0;
#pragma unroll
      for (const float threshold : kThresholds.of) count += lower_edge > threshold ? 1 : 0;
      cells[threadIdx.x] = {kThresholds.pick(count), code_of(count) | code_of(count + 1) << 16};
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ u32 code_of(float value) const {
    // Adding 2^23 rounds to an integer and leaves it in the low bits.
    const Cell cell = cells_[bits_of(fmaf(value, kCellsPerUnit, 0x1p23F - kLowest * kCellsPerUnit)) % kWarpSize];
    return __byte_perm(cell.codes, 0, value > cell.threshold ? 0x4442 : 0x4440);
  }

 private:
  struct alignas(8) Cell {
    float threshold;  // The first threshold at or above the cell's lower edge.
    u32 codes;        // The code up to the threshold in the low half, and above it in the high one.
  };

  // The distance from a cell's centre to its edge, with a margin for the rounding of the index.
  static constexpr float kReach = 0.51F / kCellsPerUnit;

  static __device__ constexpr bool thresholds_are_far_apart() {
    constexpr Levels kThresholds = Format::thresholds();
    for (int i = 1; kThresholds.of[i] < 1; ++i) {
      if (kThresholds.of[i] - kThresholds.of[i - 1] <= 2 * kReach) return false;
    }
    return true;
  }

  const Cell* cells_;
};

template <>
struct Coder<Nf4> : Cells<Nf4, -1, 15> {
  __device__ __forceinline__ explicit Coder(const QuantizeArguments& /*a*/) : Cells([](u32 count) { return count; }) {}
  __device__ __forceinline__ u32 operator()(const Scaling& scaling, float value) const {
    return code_of(rounded_product(value, scaling.factor));
  }
};

template <>
struct Coder<Fp4> : Cells<Fp4, 0, 15> {
  __device__ __forceinline__ explicit Coder(const QuantizeArguments& /*a*/)
      : Cells([](u32 count) { return Fp4::code_of_rank(count % 8); }) {}
  __device__ __forceinline__ u32 operator()(const Scaling& scaling, float value) const {
    const float normalized = rounded_product(value, scaling.factor);
    return code_of(fabsf(normalized)) + Fp4::sign_of(normalized);
  }
};

// A binary search over the boundaries between levels. A boundary that a tie must cross is stored one ulp lower. A
// word of padding after each 32 puts the candidates of a step in different banks.
template <>
class Coder<Map8> {
  static __host__ __device__ constexpr u32 padded_index(int code) { return code + code / kWarpSize; }

 public:
  __device__ __forceinline__ explicit Coder(const QuantizeArguments& a) {
    __shared__ float boundaries[padded_index(Map8::kTableSize)];
    if (const int upper = threadIdx.x; upper > 0 && upper < Map8::kTableSize) {
      const float boundary = Map8::boundary(a.given, upper);
      boundaries[padded_index(upper)] = upper % 2 == 0 ? float_below(boundary) : boundary;
    }
    __syncthreads();
    boundaries_ = reinterpret_cast<const u8*>(boundaries);
#pragma unroll
    for (int i = 1; i < 8; ++i) eighths_[i] = boundaries[padded_index(32 * i)];
  }

  __device__ __forceinline__ u32 operator()(const Scaling& scaling, float value) const {
    const float normalized = rounded_product(value, scaling.factor);
    const bool half = normalized > eighths_[4];
    const float quartile = half ? eighths_[6] : eighths_[2];
    const float below = half ? eighths_[5] : eighths_[1];
    const float above = half ? eighths_[7] : eighths_[3];
    u32 offset = half ? 4 * padded_index(128) : 0;
    ptx::add_if_above(offset, 4 * padded_index(64), normalized, quartile);
    ptx::add_if_above(offset, 4 * padded_index(32), normalized, normalized > quartile ? above : below);
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      const u32 distance = 4 * padded_index(step);
      ptx::add_if_above(offset, distance, normalized, *reinterpret_cast<const float*>(boundaries_ + offset + distance));
    }
    return __byte_perm(offset * 15888 + 63488, 0,
                       0x4442);  // Byte 2 of this product is the code whose 4 * padded_index is `offset`.
  }

 private:
  static __device__ __forceinline__ float float_below(float value) {
    return float_from_bits(value == 0 ? 0x80000001U : bits_of(value) + (value > 0 ? -1 : 1));
  }

  const u8* boundaries_;
  float eighths_[8];  // The first three steps read registers, since shared memory's bandwidth is the limit.
};

}  // namespace kernlet::kernels
