// Checks on the arguments that compressing and decompressing share.
#pragma once

#include "core/api/plans.hpp"
#include "core/formats/compressed/container.hpp"
#include "plugins/families/compress/operations.hpp"

namespace kernlet {

// A tensor of f32, f64, f16 or bf16.
kl_tensor read_compressible(const char* name, const kl_tensor* given);

// A vector with exactly that many elements of that type.
kl_tensor read_exact_vector(const char* name, const kl_tensor* given, int32_t dtype, int64_t count);

// One of a call's arrays, with its stream.
struct ArrayAndStream {
  std::string name;
  std::string packed_name;
  kl_tensor view;  // Its shape, without data.
  kl_tensor values;
  kl_tensor packed;

  [[nodiscard]] int64_t count() const { return values.shape[0]; }
  [[nodiscard]] int64_t capacity() const { return packed.shape[0]; }
};

std::vector<ArrayAndStream> read_arrays(int64_t count, const char* name, const kl_tensor* arrays,
                                        const kl_tensor* packed);

// Checks the header of a stream in host memory, and throws what is wrong with it.
compressed::Header read_header(const char* name, const void* stream, uint64_t available);

}  // namespace kernlet
