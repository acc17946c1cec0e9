#include "core/api/boundary.hpp"
#include "core/api/matmul/product.hpp"
#include "core/cpu/backend.hpp"

namespace kernlet {
namespace {

// Elsewhere, rounding x would gain no time.
Product with_rounding(const Call& call, Product product) {
  const int32_t format = product.w.format;
  const bool has_integer_kernel = format == KL_FORMAT_Q4_0 || format == KL_FORMAT_Q4_K || format == KL_FORMAT_Q8_0;
  if (has_integer_kernel && !call.is_on_gpu() && !product.has(KL_MATMUL_TRANSPOSE))
    product.options.flags |= cpu::kRoundsInput;
  return product;
}

void matmul(Call& call, const Product& product) {
  if (product.x_format == 0 || product.x_format == KL_FORMAT_Q8_0) {
    call.begin(product.operands(), {"matmul"});
    call.expect_work(work_of(call, product));
    multiply(call, product.x_format == 0 ? product : with_rounding(call, product));
  } else {
    call.begin(product.operands(), {"matmul", "find_outliers", "quantize_inputs", "add_outliers"});
    quantize_and_multiply(call, product);
  }
}

}  // namespace
}  // namespace kernlet

using namespace kernlet;

kl_status kl_matmul(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                    const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { matmul(current, read_product(x, w, y, options)); });
}

kl_status kl_matmul_scratch(kl_context* context, const kl_tensor* x, const kl_quantized* w, const kl_tensor* y,
                            const kl_matmul_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { matmul(current, read_product(x, w, y, options)); });
}

kl_status kl_matmul_quantized(kl_context* context, const kl_quantized* x, const kl_quantized* w, const kl_tensor* y,
                              const kl_matmul_options* options, const kl_call* call) {
  return run_operation(__func__, context, call,
                       [&](Call& current) { matmul(current, read_product(x, w, y, options)); });
}

kl_status kl_matmul_quantized_scratch(kl_context* context, const kl_quantized* x, const kl_quantized* w,
                                      const kl_tensor* y, const kl_matmul_options* options, uint64_t* bytes) {
  return measure_operation(__func__, context, bytes,
                           [&](Call& current) { matmul(current, read_product(x, w, y, options)); });
}
