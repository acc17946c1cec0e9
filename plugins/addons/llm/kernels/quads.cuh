// Loads and stores of four neighbouring values.
#pragma once

#include "plugins/addons/llm/kernels/arguments.hpp"
#include "plugins/kernels/ptx/memory.cuh"
#include "plugins/kernels/ptx/pairs.cuh"

namespace kernlet::kernels {

struct alignas(16) Quad {
  float of[kQuad];
};

// Gives the quad of `function(i)`.
template <class Function>
__device__ __forceinline__ Quad quad_of(const Function& function) {
  return {{function(0), function(1), function(2), function(3)}};
}

__device__ __noinline__ inline Quad load_values(Row row, u32 column, u32 length) {
  return quad_of([&](u32 i) { return column + i < length ? row[column + i] : 0; });
}

__device__ __noinline__ inline void store_values(Row row, u32 column, u32 length, Quad values) {
#pragma unroll
  for (u32 i = 0; i < kQuad; ++i) {
    if (column + i < length) row.set(column + i, values.of[i]);
  }
}

// The type is f16 or bf16.
__device__ __forceinline__ Quad widen_quad(int type, const uint2& pairs) {
  return quad_of([&](int i) {
    const auto bits = static_cast<u16>((i < 2 ? pairs.x : pairs.y) >> (i % 2 * 16));
    return type == F16::kDtype ? F16{bits}.widen() : Bf16{bits}.widen();
  });
}

// `column` is a multiple of 4 below `length`. Values past the end are 0.
__device__ __forceinline__ Quad load_quad(const Row& row, u32 column, u32 length) {
  if (!row.in_quads) return load_values(row, column, length);
  if (row.type == F32::kDtype) return *reinterpret_cast<const Quad*>(row.data + i64{column} * 4);
  return widen_quad(row.type, *reinterpret_cast<const uint2*>(row.data + i64{column} * 2));
}

template <class Arch, class T>
__device__ __forceinline__ uint2 narrow_quad(const Quad& values) {
  return {ptx::cvt_rn_x2<Arch, T>(values.of[0], values.of[1]), ptx::cvt_rn_x2<Arch, T>(values.of[2], values.of[3])};
}

template <class Arch>
__device__ __forceinline__ void store_quad(const Row& row, u32 column, u32 length, const Quad& values) {
  if (!row.in_quads) {
    store_values(row, column, length, values);
  } else if (row.type == F32::kDtype) {
    *reinterpret_cast<Quad*>(row.data + i64{column} * 4) = values;
  } else {
    *reinterpret_cast<uint2*>(row.data + i64{column} * 2) =
        row.type == F16::kDtype ? narrow_quad<Arch, F16>(values) : narrow_quad<Arch, Bf16>(values);
  }
}

// Loads the quads from `first` on, `step` columns apart. Those past the end are 0. For quads the loads are in flight
// together, whereas each load_quad waits for its data.
template <int kCount>
__device__ __forceinline__ void load_quads(const Row& row, u32 first, u32 step, u32 length, Quad (&quads)[kCount]) {
  if (row.in_quads && row.type == F32::kDtype) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      quads[i] =
          first + i * step < length ? *reinterpret_cast<const Quad*>(row.data + i64{first + i * step} * 4) : Quad{};
  } else if (row.in_quads) {
    uint2 pairs[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      pairs[i] =
          first + i * step < length ? *reinterpret_cast<const uint2*>(row.data + i64{first + i * step} * 2) : uint2{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) quads[i] = widen_quad(row.type, pairs[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      quads[i] = first + i * step < length ? load_values(row, first + i * step, length) : Quad{};
  }
}

// An operand's row. For the word `dense`, the host has checked that the inputs are f32 and that every operand is whole
// quads. Telling the compiler so leaves under half of the code, which a short kernel spends much of its time fetching.
template <class Format>
__device__ __forceinline__ Row output_row(const Array& array, const Place& at) {
  Row row = array[at];
  row.in_quads = row.in_quads || kIsSame<Format, Dense>;
  return row;
}
template <class Format>
__device__ __forceinline__ Row input_row(const Array& array, const Place& at) {
  const Row row = array[at];
  return kIsSame<Format, Dense> ? Row{row.data, sizeof(float), F32::kDtype, true} : row;
}

// A hint, which is safe while the previous kernel still writes the row.
__device__ __forceinline__ void prefetch_column(const Row& row, u32 column, u32 length) {
  if (row.in_quads && column < length) ptx::prefetch_l2(row.data + column * row.stride);
}

// The thread's place in a grid that has one for each item.
template <auto kTile>
__device__ __forceinline__ u32 item_of_thread() {
  return blockIdx.x * kTile.threads() + threadIdx.x;
}

}  // namespace kernlet::kernels
