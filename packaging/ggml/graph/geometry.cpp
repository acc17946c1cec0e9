#include "packaging/ggml/graph/geometry.hpp"

#include <algorithm>

namespace kernlet::ggml {
namespace {

constexpr int kLast = KL_MAX_AXES - 1;

View view_in(int32_t dtype, const Tensor& tensor, int64_t row_length, int64_t column_stride) {
  View view{dtype, {tensor.ne[3], tensor.ne[2], tensor.ne[1], row_length}, {0, 0, 0, column_stride}};
  for (int axis = 0; axis < kLast; ++axis)
    view.strides[axis] = static_cast<int64_t>(tensor.nb[kLast - axis]) / view.element_bytes();
  return view;
}

}  // namespace

int64_t row_bytes_of(const Tensor& tensor) {
  return tensor.ne[0] / type_of(tensor).block_values * type_of(tensor).block_bytes;
}

size_t bytes_of(const Tensor& tensor) {
  if (tensor.count() == 0) return 0;
  const TypeInfo& type = type_of(tensor);
  size_t bytes = (tensor.ne[0] / type.block_values - 1) * tensor.nb[0] + type.block_bytes;
  for (int axis = 1; axis < kDims; ++axis) bytes += (tensor.ne[axis] - 1) * tensor.nb[axis];
  return bytes;
}

bool is_contiguous(const Tensor& tensor) {
  const TypeInfo& type = type_of(tensor);
  size_t stride = type.block_bytes;
  for (int axis = 0; axis < kDims; ++axis) {
    const int64_t length = tensor.ne[axis] / (axis == 0 ? type.block_values : 1);
    if (length > 1 && tensor.nb[axis] != stride) return false;
    stride *= length;
  }
  return true;
}

bool is_addressable(const Tensor& tensor) {
  const TypeInfo& type = type_of(tensor);
  const bool is_encoded = type.block_values > 1;
  const size_t unit = is_encoded ? 2 - type.block_bytes % 2 : type.block_bytes;
  size_t offsets = tensor.view_offset;
  for (int axis = 0; axis < kDims; ++axis) offsets |= tensor.ne[axis] > 1 ? tensor.nb[axis] : 0;
  const bool has_packed_rows =
      tensor.ne[0] % type.block_values == 0 && tensor.nb[0] == static_cast<size_t>(type.block_bytes);
  // The add-on's indices have 32 bits.
  const bool fits = tensor.ne[0] <= INT32_MAX && tensor.rows() <= INT32_MAX && tensor.count() <= int64_t{1} << 33;
  return offsets % unit == 0 && (!is_encoded || has_packed_rows) && fits;
}

bool is_all_of(const Tensor& view, const Tensor& tensor) {
  return &view.root() == &tensor.root() && view.view_offset == tensor.view_offset && view.count() == tensor.count() &&
         is_contiguous(view) && is_contiguous(tensor);
}

bool broadcasts_to(const Tensor& part, const Lengths& whole) {
  return std::ranges::equal(shape_of(part), whole,
                            [](int64_t own, int64_t wanted) { return own == wanted || own == 1; });
}

View View::of(const Tensor& tensor) {
  const TypeInfo& type = type_of(tensor);
  const bool is_encoded = type.block_values > 1;
  const int64_t stride = is_encoded ? 1 : static_cast<int64_t>(tensor.nb[0]) / type.block_bytes;
  return view_in(type.dtype != 0 ? type.dtype : KL_U8, tensor, is_encoded ? row_bytes_of(tensor) : tensor.ne[0],
                 stride);
}

View View::of_bits(const Tensor& tensor) {
  const TypeInfo& type = type_of(tensor);
  const int64_t size = type.block_bytes % 2 != 0 ? 1 : (type.block_values == 1 && type.block_bytes % 4 == 0 ? 4 : 2);
  const int32_t dtype = size == 4 ? KL_F32 : (size == 2 ? KL_U16 : KL_U8);
  return view_in(dtype, tensor, row_bytes_of(tensor) / size,
                 size == type.block_bytes ? static_cast<int64_t>(tensor.nb[0]) / size : 1);
}

View View::packed(int32_t dtype, const Lengths& shape) {
  return {dtype, shape, {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}};
}

int64_t View::bytes() const {
  int64_t last = 0;
  for (int axis = 0; axis <= kLast; ++axis) last += (shape[axis] - 1) * strides[axis];
  return count() == 0 ? 0 : (last + 1) * element_bytes();
}

bool View::is_packed() const { return *this == packed(dtype, shape); }

bool View::operator==(const View& other) const {
  for (int axis = 0; axis <= kLast; ++axis) {
    if (shape[axis] > 1 && strides[axis] != other.strides[axis]) return false;
  }
  return dtype == other.dtype && shape == other.shape;
}

View View::permuted(const std::array<int, KL_MAX_AXES>& order) const {
  View view = *this;
  for (int axis = 0; axis <= kLast; ++axis) {
    view.shape[axis] = shape[order[axis]];
    view.strides[axis] = strides[order[axis]];
  }
  return view;
}

// From the innermost axis out, each new axis is cut from a stretch of elements that are evenly spaced.
std::optional<View> View::reshaped(const Lengths& wanted) const {
  View view = packed(dtype, wanted);
  if (view.count() != count()) return std::nullopt;
  int next = kLast;
  int64_t left = 1;
  int64_t stride = 1;
  for (int axis = kLast; axis >= 0 && count() > 0; --axis) {
    for (; left % wanted[axis] != 0; left *= shape[next--]) {
      if (left == 1) stride = strides[next];
      if (shape[next] > 1 && strides[next] != stride * left) return std::nullopt;
    }
    view.strides[axis] = stride;
    stride *= wanted[axis];
    left /= wanted[axis];
  }
  return view;
}

std::optional<View> View::as_matrix() const {
  const std::optional<View> matrix = reshaped({1, 1, shape[0] * shape[1] * shape[2], shape[kLast]});
  if (!matrix || (shape[kLast] > 1 && matrix->strides[kLast] != 1)) return std::nullopt;
  if (matrix->shape[2] == 1) return packed(dtype, matrix->shape);
  if (matrix->strides[2] < shape[kLast]) return std::nullopt;
  return View{dtype, matrix->shape, {0, 0, matrix->strides[2], 1}};
}

bool repeat_alike(std::span<View* const> views) {
  constexpr size_t kMostViews = 3;
  constexpr int64_t kLongestMerged = 1 << 30;
  using Strides = std::array<int64_t, kMostViews>;
  std::array<View, kMostViews> results{};
  int filled = KL_MAX_AXES;  // The outermost axis so far.
  const auto add_axis = [&](int64_t length, const Strides& strides) {
    if (length == 1) return true;
    bool continues = filled <= kLast && results[0].shape[filled] * length <= kLongestMerged;
    for (size_t i = 0; continues && i < views.size(); ++i)
      continues = strides[i] == results[i].strides[filled] * results[i].shape[filled];
    if (!continues && --filled < 0) return false;
    for (size_t i = 0; i < views.size(); ++i) {
      results[i].shape[filled] *= length;
      if (!continues) results[i].strides[filled] = strides[i];
    }
    return true;
  };

  for (int axis = kLast; axis >= 0; --axis) {
    // Only one of the views may be shorter than the first and longer than 1.
    const int64_t length = views[0]->shape[axis];
    int64_t period = length;
    for (const View* view : views) period = view->shape[axis] > 1 ? std::min(period, view->shape[axis]) : period;
    Strides within{};
    Strides between{};
    for (size_t i = 0; i < views.size(); ++i) {
      within[i] = views[i]->shape[axis] > 1 ? views[i]->strides[axis] : 0;
      between[i] = views[i]->shape[axis] == length ? within[i] * period : 0;
    }
    if (length == 0 || !add_axis(period, within) || !add_axis(length / period, between)) return false;
  }
  for (size_t i = 0; i < views.size(); ++i) *views[i] = {views[i]->dtype, results[i].shape, results[i].strides};
  return true;
}

}  // namespace kernlet::ggml
