// Sizes, names and constructors for the C API's tensors.
#pragma once

#include <kernlet/kernlet.h>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/format.hpp"
#include "core/formats/floats.hpp"

namespace kernlet {

static_assert(F32::kDtype == KL_F32 && F16::kDtype == KL_F16 && Bf16::kDtype == KL_BF16);

using Shape = std::vector<int64_t>;

// No count of elements or bytes may pass this, so that sums of a few of them cannot overflow.
constexpr int64_t kLargestSize = int64_t{1} << 56;

// Nothing if an extent is negative, or if the product of the non-zero extents and `factor` is too large.
inline std::optional<int64_t> checked_size(std::span<const int64_t> shape, int64_t factor = 1) {
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(factor, std::max<int64_t>(extent, 1), &factor)) return std::nullopt;
    empty = empty || extent == 0;
  }
  if (factor > kLargestSize) return std::nullopt;
  return empty ? 0 : factor;
}

inline std::span<const int64_t> shape_of(const kl_tensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.rank)};
}

inline Shape extents_of(const kl_tensor& tensor) { return {tensor.shape, tensor.shape + tensor.rank}; }

inline int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

inline int64_t element_count(const kl_tensor& tensor) { return element_count(shape_of(tensor)); }

constexpr int64_t element_bits(int32_t dtype) { return (dtype >> 8) & 0xFF; }
constexpr int64_t element_bytes(int32_t dtype) { return element_bits(dtype) / 8; }

// The bytes of a packed tensor, which may have 4-bit elements. Each row starts on a byte.
inline int64_t packed_bytes(int32_t dtype, std::span<const int64_t> shape) {
  const int64_t rows = shape.empty() ? 1 : element_count(shape.first(shape.size() - 1));
  const int64_t columns = shape.empty() ? 1 : shape.back();
  return rows * ((columns * element_bits(dtype) + 7) / 8);
}

inline std::string dtype_name(int32_t dtype) {
  switch (dtype) {
    case KL_BF16: return "bf16";
    case KL_BOOL: return "bool";
    case KL_F8_E4M3: return "f8_e4m3";
    case KL_F8_E5M2: return "f8_e5m2";
    default: {
      const int code = dtype & 0xFF;
      const bool is_number = dtype >> 16 == 1 && code <= 2;
      return is_number ? formatted("{}{}", "iuf"[code], element_bits(dtype)) : formatted("{:#x}", dtype);
    }
  }
}

inline std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t extent : shape) text += formatted("{}{}", text.empty() ? "" : ", ", extent);
  return "[" + text + "]";
}

// A packed tensor on the host. The shape has at most KL_MAX_RANK extents.
inline kl_tensor host_tensor(const void* data, int32_t dtype, const Shape& shape) {
  kl_tensor tensor{};
  tensor.data = const_cast<void*>(data);
  tensor.device = KL_CPU;
  tensor.dtype = dtype;
  tensor.rank = static_cast<int16_t>(shape.size());
  std::ranges::copy(shape, tensor.shape);
  return tensor;
}

// Null stays null, since scratch queries pass no pointers.
inline void* advance(void* data, int64_t bytes) {
  return data == nullptr ? nullptr : static_cast<std::byte*>(data) + bytes;
}

// One of the C API's growable structs, with its size set and every default.
template <class T>
T sized() {
  T value{};
  value.size = sizeof(T);
  return value;
}

}  // namespace kernlet
