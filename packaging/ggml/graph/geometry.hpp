// ggml's tensors as kernlet's, without their addresses. Axes are outermost first from here on.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "packaging/ggml/host/names.hpp"

namespace kernlet::ggml {

using Lengths = std::array<int64_t, KL_MAX_AXES>;

inline Lengths shape_of(const Tensor& tensor) { return {tensor.ne[3], tensor.ne[2], tensor.ne[1], tensor.ne[0]}; }
inline bool have_same_shape(const Tensor& a, const Tensor& b) { return shape_of(a) == shape_of(b); }

// From the first byte to past the last.
size_t bytes_of(const Tensor& tensor);
int64_t row_bytes_of(const Tensor& tensor);
bool is_contiguous(const Tensor& tensor);
// The add-on can address it: its strides are whole elements, and an encoded row is packed.
bool is_addressable(const Tensor& tensor);
// `view` is all of `tensor`, in the same order.
bool is_all_of(const Tensor& view, const Tensor& tensor);
// Each axis of `part` has the length of `whole`'s, or 1.
bool broadcasts_to(const Tensor& part, const Lengths& whole);

// Four axes with strides in elements. An encoded tensor is the bytes of its rows.
struct View {
  int32_t dtype = 0;
  Lengths shape = {1, 1, 1, 1};
  Lengths strides = {};

  static View of(const Tensor& tensor);
  // Any type, as integers that only a copy may read.
  static View of_bits(const Tensor& tensor);
  static View packed(int32_t dtype, const Lengths& shape);

  [[nodiscard]] int64_t element_bytes() const { return (dtype >> 8 & 0xFF) / 8; }
  [[nodiscard]] int64_t count() const { return shape[0] * shape[1] * shape[2] * shape[3]; }
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] bool is_packed() const;
  // Axis i of the result is axis `order[i]` of this.
  [[nodiscard]] View permuted(const std::array<int, KL_MAX_AXES>& order) const;
  // The same elements in another shape, if strides can express that.
  [[nodiscard]] std::optional<View> reshaped(const Lengths& wanted) const;
  // As packed rows at a constant pitch.
  [[nodiscard]] std::optional<View> as_matrix() const;

  bool operator==(const View& other) const;
};

// Gives views the shape of the first, which each of the others repeats to fill. It splits the axes that repeat, and
// merges those that it can. False if more than four remain.
bool repeat_alike(std::span<View* const> views);

struct Range {
  std::byte* data;
  size_t bytes;

  [[nodiscard]] bool meets(const Range& other) const {
    return std::less()(data, other.data + other.bytes) && std::less()(other.data, data + bytes);
  }
};

// The memory that ggml gave the tensor.
inline Range home_of(const Tensor& tensor) { return {static_cast<std::byte*>(tensor.data), bytes_of(tensor)}; }

}  // namespace kernlet::ggml
