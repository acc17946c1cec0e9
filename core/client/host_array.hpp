// Arrays in ordinary host memory, which need no context.
#pragma once

#include "core/base/error.hpp"
#include "core/base/tensors.hpp"
#include "core/formats/floats.hpp"

namespace kernlet {

using Bytes = std::vector<std::byte>;

// A packed tensor on the host that owns its elements.
struct HostArray {
  int32_t dtype = KL_F32;
  Shape shape;
  Bytes bytes;

  HostArray(int32_t dtype, Shape extents)
      : dtype(dtype), shape(std::move(extents)), bytes(packed_bytes(dtype, shape)) {}

  [[nodiscard]] int64_t count() const { return element_count(shape); }
  [[nodiscard]] kl_tensor tensor() const { return host_tensor(bytes.data(), dtype, shape); }
  [[nodiscard]] float at(int64_t index) const { return load_float(bytes.data(), dtype, index); }
  void set(int64_t index, float value) { store_float(bytes.data(), dtype, index, value); }
};

}  // namespace kernlet
