// Changes of type on the way from and to files.
#pragma once

#include <optional>

#include "core/base/client.hpp"

namespace kernlet::cli {

inline HostArray converted(const kl_tensor& tensor, int32_t dtype) {
  HostArray array(dtype, extents_of(tensor));
  for (int64_t i = 0, count = array.count(); i < count; ++i) array.set(i, load_float(tensor.data, tensor.dtype, i));
  return array;
}

// npy has no bf16. f32 holds each of its values exactly.
inline HostArray for_npy(HostArray array) {
  return array.dtype == KL_BF16 ? converted(array.tensor(), KL_F32) : std::move(array);
}

inline std::optional<int64_t> first_not_finite(const kl_tensor& tensor) {
  for (int64_t i = 0, count = element_count(tensor); i < count; ++i) {
    if (!is_finite(load_float(tensor.data, tensor.dtype, i))) return i;
  }
  return std::nullopt;
}

}  // namespace kernlet::cli
