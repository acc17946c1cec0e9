// Checks on the tensors that a caller passes. Each gives a copy in the form that the runtime and backends expect.
#pragma once

#include <kernlet/kernlet.h>

namespace kernlet {

inline bool is_aligned(const void* data, int64_t alignment) {
  return reinterpret_cast<uintptr_t>(data) % alignment == 0;
}

// Everything but the pointer and the strides. `member` is "", or ".view" inside a quantized tensor.
kl_tensor read_description(const char* name, const char* member, kl_tensor tensor);
void require_float(const char* name, const char* member, const kl_tensor& tensor);

// Any type of whole bytes.
kl_tensor read_tensor(const char* name, const kl_tensor* given);

// f32, f16 or bf16.
kl_tensor read_float_tensor(const char* name, const kl_tensor* given);

// The tensor as rank 1. It must be packed.
kl_tensor as_vector(const char* name, const kl_tensor& tensor);

// The tensor as rank 2 with strides, its leading axes merged. They must be one constant stride over packed rows.
kl_tensor as_matrix(const char* name, const kl_tensor& tensor);

// Checks the description, and sets the defaults and the bytes that each part needs.
kl_quantized lay_out_quantized(const char* name, kl_quantized q);

// Also checks that the parts are large enough and aligned.
kl_quantized read_quantized(const char* name, const kl_quantized* given);

// Plain values, as KL_FORMAT_DENSE.
kl_quantized as_weights(const kl_tensor& tensor);
// Quantized, or plain floats.
kl_quantized read_weights(const char* name, const char* view_name, const kl_quantized* given);

// The same values as rank 1 if the format allows, and otherwise as rank 2.
kl_quantized flattened(const kl_quantized& q);

void require_same_shape(const char* name, const kl_tensor& tensor, const char* other_name, const kl_tensor& other);

}  // namespace kernlet
