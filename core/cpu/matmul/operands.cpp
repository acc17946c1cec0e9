#include "core/cpu/matmul/operands.hpp"

#include "core/formats/row_int8.hpp"

namespace kernlet::cpu {

RoundedRun RoundedRun::of(const float* values) {
  u32 largest = 0;
  for (int i = 0; i < kRunLength; ++i) largest = greater(largest, magnitude_bits(values[i]));
  const Scaling scaling = InputInt8::scaling_for({}, {largest, 0});
  RoundedRun run{{}, scaling.scale / InputInt8::kLargestCode};
  if (!(scaling.scale > 0)) return run;
  for (int i = 0; i < kRunLength; ++i)
    run.codes[i] = static_cast<signed char>(nearest_integer(values[i] * scaling.factor));
  return run;
}

void MatmulOperands::epilogue_of_rows(const Variant& variant, int64_t token, int64_t row, float* sums,
                                      int count) const {
  const auto address = [&](const kl_tensor& matrix, int64_t line) {
    return static_cast<u8*>(matrix.data) + (line * matrix.strides[0] + row) * bytes_of_dtype(matrix.dtype);
  };
  const auto add = [&](const kl_tensor& matrix, int64_t line) {
    float terms[kTaskRows];
    variant.widen(address(matrix, line), matrix.dtype, count, terms);
    for (int i = 0; i < count; ++i) sums[i] += terms[i];
  };
  if (bias.dtype != 0) add(bias, expert);
  if (accumulates) add(y, first_token + token);
  variant.narrow(sums, count, address(y, first_token + token), y.dtype);
}

}  // namespace kernlet::cpu
