#include <cfloat>
#include <cmath>

#include "core/check/sparse_data.hpp"
#include "core/cli/arrays.hpp"
#include "core/cli/products.hpp"
#include "core/files/npy.hpp"
#include "core/files/sparse_file.hpp"

namespace kernlet::cli {
namespace {

HostArray read_input(const Options& options, const files::SparseFile& matrix) {
  const files::TensorFile file = read_one_tensor(options.input);
  const files::StoredTensor& stored = file.tensors.begin()->second;
  const Shape& shape = stored.shape;
  if (shape.empty() || shape.size() > KL_MAX_RANK ||
      shape[shape.size() == 1 ? 0 : shape.size() - 2] != matrix.columns) {
    file.refuse("it has shape {0}; expected [{1}] or [..., {1}, N], since the matrix is {2} x {1}", shape_text(shape),
                matrix.columns, matrix.rows);
  }
  if (files::dtype_of(stored.type) == 0) file.refuse("it holds {}; expected real numbers", lower_case(stored.type));
  HostArray input(files::dtype_of(stored.type), shape);
  std::ranges::copy(stored.bytes, input.bytes.begin());
  return input;
}

struct QuantizedColumns {
  HostArray codes;
  HostArray scales;
};

// The largest magnitude of each column gets the highest code.
QuantizedColumns quantize_columns(const Options& options, const HostArray& input, const SparseTypes& types) {
  Shape of_scales = input.shape;
  of_scales.erase(of_scales.end() - 2);
  const int64_t columns = input.shape.back();
  const int64_t each = columns * input.shape[input.shape.size() - 2];
  const auto column_of = [&](int64_t i) { return i / each * columns + i % columns; };
  check::Numbers numbers = check::numbers_of(input);
  check::Numbers scales(element_count(of_scales), FLT_MIN);
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    if (std::isnan(numbers[i]) || std::abs(numbers[i]) > FLT_MAX)
      files::refuse_path(options.input, "value {} is {}, which cannot be quantized", i, numbers[i]);
    scales[column_of(i)] = std::max<double>(
        scales[column_of(i)], static_cast<float>(std::abs(numbers[i]) / ((1 << (types.dense_bits - 1)) - 1)));
  }
  for (int64_t i = 0; i < std::ssize(numbers); ++i) numbers[i] = std::nearbyint(numbers[i] / scales[column_of(i)]);
  return {check::array_of(types.dtype_for(types.dense_bits), input.shape, numbers),
          check::array_of(KL_F32, of_scales, scales)};
}

HostSparse encode(const Options& options, const files::SparseFile& matrix, const SparseTypes& types) {
  const HostSparse csr = matrix.csr();
  const kl_sparse stored = csr.view();
  const int32_t dtype = types.dtype_for(types.sparse_bits);
  const double smallest = dtype == KL_F16 ? 0x1p-25 : dtype == KL_BF16 ? 0x1p-134 : dtype == KL_F32 ? 0x1p-150 : 0;
  const auto lost = std::ranges::count_if(
      matrix.cells, [&](const auto& cell) { return cell.value != 0 && std::abs(cell.value) <= smallest; });
  if (lost > 0)
    tell(formatted("warning: {} of the matrix's entries round to zero in {}; --dtype f64 keeps them", lost,
                   dtype_name(dtype)));
  try {
    return convert_on_host(source_of(&stored),
                           {.vector_length = options.vector_lengths.empty() ? 1 : options.vector_lengths[0],
                            .dtype = dtype,
                            .bits = types.sparse_bits});
  } catch (const Error& error) {
    if (error.status() != KL_BAD_DATA) throw;
    files::refuse_path(options.weights, "{} (counted from 0)", error.what());
  }
}

}  // namespace

int spmm(const Options& options) {
  const files::SparseFile matrix = files::read_sparse_file(options.weights);
  HostArray input = read_input(options, matrix);
  const bool is_vector = input.shape.size() == 1;
  if (is_vector) input.shape.push_back(1);
  Shape shape = input.shape;
  shape[shape.size() - 2] = matrix.rows;
  if (!checked_size(shape, 8))
    fail(KL_INVALID, "the product would have shape {}, which is too large", shape_text(shape));
  files::OutputFile output(options.output, options.force);

  const int32_t dtype = options.dtype != 0 ? options.dtype : is_float_dtype(input.dtype) ? input.dtype : KL_F64;
  const SparseTypes types = options.sparse_types.empty() ? SparseTypes{dtype} : options.sparse_types[0];
  QuantizedColumns dense{std::move(input), HostArray(0, {0})};
  if (types.float_dtype == 0) {
    dense = quantize_columns(options, dense.codes, types);
  } else if (dense.codes.dtype != dtype) {
    dense.codes = check::array_of(dtype, dense.codes.shape, check::numbers_of(dense.codes));
  }
  const HostSparse encoded = encode(options, matrix, types);

  HostArray product(dtype == KL_F16 || types.float_dtype == KL_F64 ? dtype : KL_F32, shape);
  const kl::Context context = create_context(options.context);
  const kl_sparse a = encoded.view();
  const kl_tensor b = dense.codes.tensor();
  const kl_tensor c = product.tensor();
  const kl_spmm_options settings{sizeof(settings), 0, 0, dense.scales.tensor()};
  kl::check(kl_spmm(context.get(), &a, &b, &c, &settings, nullptr));
  if (is_vector) product.shape.pop_back();
  files::write_npy(output, product);

  if (first_not_finite(c))
    tell(formatted("warning: the product holds NaN or infinity, since an operand does or a value is too large for {}",
                   dtype_name(dtype)));
  print_product(options, context.get(), product);
  return 0;
}

}  // namespace kernlet::cli
