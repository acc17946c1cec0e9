// A quantized tensor as kernels see it.
#pragma once

#include "core/formats/numbers.hpp"

namespace kernlet {

// The C API's KL_PART_ and KL_QUANTIZED_ values.
enum Part : u8 { kCodes, kScales, kScaleScales, kScaleTable, kScaleOffset, kPartCount };
constexpr u32 kNestedFlag = 1;

struct Weights {
  void* parts[kPartCount];
  i64 count;        // Values in the tensor.
  int block_shift;  // log2 of the values that share a scale.
  bool nested;

  template <class T>
  [[nodiscard]] KL_PORTABLE T* part(Part role) const {
    return static_cast<T*>(parts[role]);
  }
  [[nodiscard]] KL_PORTABLE i64 block_size() const { return i64{1} << block_shift; }
  [[nodiscard]] KL_PORTABLE i64 block_count() const { return (count + block_size() - 1) >> block_shift; }
};

// How a format uses one part of a tensor.
struct PartLayout {
  i64 bytes = 0;
  int alignment = 1;
  bool shared = false;  // Every piece of the tensor needs all of it.
};

// Takes a checked kl_quantized, which this folder cannot name.
template <class Quantized>
Weights weights_of(const Quantized& q) {
  Weights weights{.parts = {}, .count = 1, .block_shift = 0, .nested = (q.flags & kNestedFlag) != 0};
  for (int role = 0; role < kPartCount; ++role) weights.parts[role] = q.parts[role].data;
  for (int axis = 0; axis < q.view.rank; ++axis) weights.count *= q.view.shape[axis];
  while (weights.block_size() < q.block_size) ++weights.block_shift;
  return weights;
}

}  // namespace kernlet
