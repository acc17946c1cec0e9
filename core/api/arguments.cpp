#include "core/api/arguments.hpp"

#include <bit>

#include "core/api/boundary.hpp"

namespace kernlet {
namespace {

// Whether axes [first, last) are one axis whose stride is `stride`. An axis of length 1 may have any stride.
bool axes_merge(const kl_tensor& tensor, int first, int last, int64_t stride) {
  for (int axis = last - 1; axis >= first; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    if (__builtin_mul_overflow(stride, tensor.shape[axis], &stride)) return false;
  }
  return true;
}

[[noreturn]] void refuse_strides(const char* name, const kl_tensor& tensor, const char* expected) {
  fail(KL_UNSUPPORTED, "{} has shape {} and strides {}; expected {}", name, shape_text(shape_of(tensor)),
       shape_text({tensor.strides, static_cast<size_t>(tensor.rank)}), expected);
}

}  // namespace

kl_tensor read_description(const char* name, const char* member, kl_tensor tensor) {
  if (tensor.device == 0) tensor.device = KL_CPU;
  if (tensor.device != KL_CPU && tensor.device != KL_CUDA) {
    fail(KL_INVALID, "{}{}.device is {}; expected KL_CPU or KL_CUDA", name, member, tensor.device);
  }
  if (tensor.rank < 0 || tensor.rank > KL_MAX_RANK) {
    fail(KL_INVALID, "{}{}.rank is {}; expected 0 to {}", name, member, tensor.rank, +KL_MAX_RANK);
  }
  const int64_t size = element_bytes(tensor.dtype);
  if (tensor.dtype >> 16 != 1 || !std::has_single_bit(static_cast<uint64_t>(size)) || (tensor.dtype >> 8) % 8 != 0) {
    fail(KL_INVALID, "{}{}.dtype is {:#x}; expected a type such as KL_F32, KL_F16 or KL_BF16", name, member,
         tensor.dtype);
  }
  if (!checked_size(shape_of(tensor), size)) {
    fail(KL_INVALID, "{}{}.shape is {}, which is negative or too large", name, member, shape_text(shape_of(tensor)));
  }
  return tensor;
}

void require_float(const char* name, const char* member, const kl_tensor& tensor) {
  if (!is_float_dtype(tensor.dtype)) {
    fail(KL_INVALID, "{}{}.dtype is {}; expected f32, f16 or bf16", name, member, dtype_name(tensor.dtype));
  }
}

kl_tensor read_tensor(const char* name, const kl_tensor* given) {
  const kl_tensor tensor = read_description(name, "", required(name, given));
  if (tensor.strided != 0 && tensor.strided != 1) {
    fail(KL_INVALID, "{}.strided is {}; expected 0 or 1", name, tensor.strided);
  }
  if (!is_aligned(tensor.data, element_bytes(tensor.dtype))) {
    fail(KL_INVALID, "{}.data is {}, which is not aligned to its {}-byte elements", name, tensor.data,
         element_bytes(tensor.dtype));
  }
  return tensor;
}

kl_tensor read_float_tensor(const char* name, const kl_tensor* given) {
  require_float(name, "", required(name, given));
  return read_tensor(name, given);
}

kl_tensor as_vector(const char* name, const kl_tensor& tensor) {
  if (tensor.strided != 0 && element_count(tensor) > 0 && !axes_merge(tensor, 0, tensor.rank, 1)) {
    refuse_strides(name, tensor, "a packed tensor");
  }
  return {tensor.data, tensor.device, tensor.device_id, tensor.dtype, 1, 0, {element_count(tensor)}, {}};
}

kl_tensor as_matrix(const char* name, const kl_tensor& tensor) {
  const int last = std::max(tensor.rank - 1, 0);
  const int64_t rows = element_count(shape_of(tensor).first(last));
  const int64_t columns = element_count(shape_of(tensor).subspan(last));
  int64_t stride = columns;
  if (tensor.strided != 0 && rows * columns > 0) {
    for (int axis = 0; axis < last; ++axis) {
      if (tensor.shape[axis] > 1) stride = tensor.strides[axis];
    }
    if (stride < columns || !checked_size(std::array{rows, stride}, element_bytes(tensor.dtype)) ||
        !axes_merge(tensor, last, tensor.rank, 1) || !axes_merge(tensor, 0, last, stride)) {
      refuse_strides(name, tensor, "packed rows, in rising order, a constant distance apart");
    }
  }
  return {tensor.data, tensor.device, tensor.device_id, tensor.dtype, 2, 1, {rows, columns}, {stride, 1}};
}

void require_same_shape(const char* name, const kl_tensor& tensor, const char* other_name, const kl_tensor& other) {
  if (!std::ranges::equal(shape_of(tensor), shape_of(other))) {
    fail(KL_INVALID, "{} has shape {}; expected {}, the shape of {}", name, shape_text(shape_of(tensor)),
         shape_text(shape_of(other)), other_name);
  }
}

}  // namespace kernlet
