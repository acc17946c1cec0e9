#include "plugins/families/matmul/check/product.hpp"

#include <cmath>
#include <cstring>

namespace kernlet::check {
namespace {

int64_t experts_of(const ProductCase& each) { return std::max<int64_t>(std::ssize(each.counts), 1); }
int32_t output_dtype_of(const ProductCase& each) { return each.output_dtype != 0 ? each.output_dtype : each.dtype; }
bool is_transposed(const ProductCase& each) { return (each.flags & KL_MATMUL_TRANSPOSE) != 0; }
bool rounds_input(const ProductCase& each) { return (each.flags & KL_MATMUL_ROUND_INPUT) != 0; }

// Rows and blocks differ in size, so that a scale from the wrong place shows.
HostArray uneven(int32_t dtype, const Shape& shape, int64_t block, float size, Random& random) {
  HostArray values(dtype, shape);
  float deviation = 1;
  for (int64_t i = 0, count = values.count(); i < count; ++i) {
    if (i % std::max<int64_t>(block, 32) == 0) deviation = size * static_cast<float>(1 + random.below(4));
    values.set(i, deviation * random.normal());
  }
  return values;
}

constexpr int64_t kOutlierStep = 128;

HostArray weights_like_a_models(int32_t dtype, const Shape& shape, const ProductCase& each, Random& random) {
  const Values kind = each.values;
  if (kind == Values::kGrowing) {
    HostArray w = random.normals(dtype, shape, each.weight_size);
    for (int64_t i = 0; i < w.count(); ++i)
      w.set(i, std::ldexp(w.at(i), static_cast<int>(13 * (i % shape[1]) / shape[1]) - 12));
    return w;
  }
  HostArray w = random.normals(dtype, shape, kind == Values::kOneSigned ? 3e-4F : 0.02F);
  for (int64_t i = 0; i < w.count() && kind != Values::kOneSigned; ++i) {
    if (i % shape[1] % kOutlierStep == 0) {
      w.set(i, 40 * w.at(i));
    } else if (kind == Values::kPruned) {
      w.set(i, i / shape[1] % 4 == 0 || random.below(10) > 0 ? 0 : 10 * w.at(i));
    }
  }
  return w;
}

HostArray with_one_sign(HostArray x, Values kind) {
  const float at_outliers = kind == Values::kOutlierColumns ? 0.01F : (kind == Values::kPruned ? 0.0F : 1.0F);
  for (int64_t i = 0; i < x.count(); ++i)
    x.set(i, std::abs(x.at(i)) * (i % x.shape[1] % kOutlierStep == 0 ? at_outliers : 1));
  return x;
}

HostArray rows_of(const HostArray& matrix, int64_t first, int64_t count) {
  HostArray part(matrix.dtype, {count, matrix.shape[1]});
  std::ranges::copy(
      std::span(matrix.bytes).subspan(first * matrix.shape[1] * element_bytes(matrix.dtype), part.bytes.size()),
      part.bytes.begin());
  return part;
}

// From the stored orientation to [experts * rows, columns].
HostArray as_multiplied(const HostArray& stored, const ProductCase& each) {
  HostArray weights(KL_F32, {experts_of(each) * each.rows, each.columns});
  for (int64_t row = 0; row < weights.shape[0]; ++row) {
    for (int64_t column = 0; column < each.columns; ++column) {
      const int64_t turned = (row / each.rows * each.columns + column) * each.rows + row % each.rows;
      weights.set(row * each.columns + column, stored.at(is_transposed(each) ? turned : row * each.columns + column));
    }
  }
  return weights;
}

// What x stands for once it is int8, by the rule in docs/matmul.md.
HostArray through_int8(const HostArray& x, float threshold) {
  const int64_t columns = x.shape[1];
  const auto is_outlier = [&](int64_t i) { return threshold > 0 && std::abs(x.at(i)) >= threshold; };
  std::vector<bool> stays(columns);
  for (int64_t i = 0; i < x.count(); ++i) stays[i % columns] = stays[i % columns] || is_outlier(i);
  HostArray result(KL_F32, x.shape);
  for (int64_t first = 0; first < x.count(); first += columns) {
    float largest = 0;
    for (int64_t i = first; i < first + columns; ++i)
      largest = std::max(largest, is_outlier(i) ? 0 : std::abs(x.at(i)));
    const float factor = largest > 0 ? 127 * (1 / largest) : 0;
    for (int64_t i = first; i < first + columns; ++i)
      result.set(i, stays[i - first] ? x.at(i) : std::nearbyint(x.at(i) * factor) * largest / 127);
  }
  return result;
}

// The same for q8_0, where each run has a scale of its own.
HostArray through_runs(const HostArray& x) {
  constexpr int64_t kRun = 32;
  HostArray runs = x;
  runs.shape = {x.count() / kRun, kRun};
  HostArray rounded = through_int8(runs, 0);
  rounded.shape = x.shape;
  return rounded;
}

bool asks_for_runs(const ProductCase& each) { return each.x_encoding && each.x_encoding->format == "q8_0"; }
bool allows_fp8(const ProductCase& each) {
  return each.x_encoding && each.x_encoding->format == "fp8_e4m3" && !each.encoding.format.starts_with("fp8");
}

}  // namespace

std::string ProductCase::text() const {
  std::vector<std::string> details = {formatted("M={} N={} K={}", tokens, rows, columns)};
  if (x_encoding) details.push_back(formatted("x {} {}", x_is_stored ? "in" : "quantized to", x_encoding->text()));
  if (threshold != 0) details.push_back(formatted("outliers from {}", threshold));
  if ((flags & KL_MATMUL_TRANSPOSE) != 0) details.emplace_back("transposed");
  if ((flags & KL_MATMUL_ACCUMULATE) != 0) details.emplace_back("accumulated");
  if (rounds_input(*this)) details.emplace_back("x rounded");
  if (!counts.empty()) details.push_back(formatted("{} experts", counts.size()));
  constexpr const char* kValues[] = {"", "inputs of one sign", "outlier columns", "growing weights", "pruned weights"};
  if (values != Values::kEven) details.emplace_back(kValues[static_cast<int>(values)]);
  return formatted("matmul of {} by {} with {}", dtype_name(dtype), encoding.text(), join(details, ", "));
}

PlacedProduct::PlacedProduct(Suite& suite, const Session& session, const ProductCase& given)
    : suite_(suite),
      session_(session),
      case_(given),
      weights_(KL_F32, {0}),
      biases_(output_dtype_of(given), {experts_of(given), given.rows}),
      before_(output_dtype_of(given), {given.tokens, given.rows}),
      x_(session, suite.place(given.place), given.dtype, {given.tokens, given.columns}, given.gap),
      y_(session, suite.place(given.place), before_.dtype, before_.shape, given.gap),
      bias_(session, suite.place(given.place), biases_.dtype, given.counts.empty() ? Shape{given.rows} : biases_.shape),
      counts_(session, suite.place(given.place), given.tokens % 2 == 0 ? KL_I32 : KL_I64, {std::ssize(given.counts)}),
      w_(sized<kl_quantized>()),
      options_(sized<kl_matmul_options>()) {
  Random random(given.rows * given.columns + given.dtype);
  const Shape matrix = is_transposed(given) ? Shape{given.columns, given.rows} : Shape{given.rows, given.columns};
  const bool is_dense = given.encoding.format == "dense";
  const int32_t dense_dtype = given.weight_dtype != 0 ? given.weight_dtype : given.dtype;
  const int32_t dtype = is_dense ? dense_dtype : KL_F32;
  const Shape shape = {experts_of(given) * matrix[0], matrix[1]};
  const HostArray values = given.values == Values::kEven
                               ? uneven(dtype, shape, given.encoding.block_size, 0.01F, random)
                               : weights_like_a_models(dtype, shape, given, random);
  if (is_dense) {
    w_.view = *dense_.emplace(session, suite.place(given.place), values, given.gap).tensor();
    weights_ = as_multiplied(values, given);
  } else {
    const HostQuantized encoded = sample_weights(suite.reference(), values, given.encoding, random);
    w_ = *quantized_.emplace(session, suite.place(given.place), encoded).view();
    weights_ = as_multiplied(dequantize_on_host(suite.reference(), encoded.view(), KL_F32), given);
  }

  options_.flags = given.flags;
  options_.outlier_threshold = given.threshold;
  if (given.output_dtype != 0) {
    biases_ = random.normals(biases_.dtype, biases_.shape);
    bias_.write(biases_);
    options_.bias = *bias_.tensor();
  }
  if (given.x_encoding) {
    const kl_quantized codes = describe_quantized(*x_.tensor(), *given.x_encoding);
    if (given.x_is_stored) {
      codes_.emplace(session, suite.place(given.place), codes);
    } else {
      options_.x_format = codes.format;
    }
  }
  if (!given.counts.empty()) {
    const int64_t pitch = w_.view.strides[0];
    w_.view.rank = 3;
    std::ranges::copy(Shape{experts_of(given), matrix[0], matrix[1]}, w_.view.shape);
    std::ranges::copy(Shape{matrix[0] * pitch, pitch, 1}, w_.view.strides);
    options_.expert_rows = *counts_.tensor();
  }
  set_inputs(0);
}

std::vector<std::string> PlacedProduct::kernels() const {
  const std::string& format = case_.encoding.format;
  const bool has_codes = case_.x_encoding && !asks_for_runs(case_) && !allows_fp8(case_);
  const std::string type = has_codes ? case_.x_encoding->format : dtype_name(case_.dtype);
  const std::string words[] = {format == "nf4" || format == "fp4" ? "table4" : format, "dense", "transposed",
                               format == "map8" || format.find("fp8") != std::string::npos ? "table8" : format};
  // A GPU that lacks bf16 multiplies it as f16.
  const bool may_take_f16 = !has_codes && (case_.dtype == KL_BF16 || rounds_input(case_));
  std::vector<std::string> kernels = session_.kernels("matmul");
  std::erase_if(kernels, [&](const std::string& kernel) {
    const auto is_named = [&](const std::string& word) { return kernel.find("_" + word + "_") != std::string::npos; };
    const bool has_type = allows_fp8(case_) ? is_named("fp8_e4m3") && is_named(format)
                                            : is_named(type) || (rounds_input(case_) && is_named("bf16")) ||
                                                  (may_take_f16 && is_named("f16"));
    const bool takes_any_type = kernel.starts_with("matmul_gemv") && !has_codes;
    return session_.is_gpu() && !takes_any_type && (!has_type || std::ranges::none_of(words, is_named));
  });
  if (has_codes && !case_.x_is_stored) {
    std::ranges::copy(kernels_for(session_, *case_.x_encoding, {"quantize_inputs"}), std::back_inserter(kernels));
    if (case_.threshold > 0)
      std::ranges::copy(kernels_for(session_, {"int8"}, {"find_outliers", "add_outliers"}),
                        std::back_inserter(kernels));
  }
  return case_.tokens * case_.rows == 0 ? std::vector<std::string>{} : kernels;
}

void PlacedProduct::set_inputs(uint64_t seed) {
  Random random(seed + case_.tokens);
  const Shape shape = {case_.tokens, case_.columns};
  HostArray inputs = case_.x_encoding ? uneven(case_.dtype, shape, 96, case_.input_size / 2, random)
                                      : random.normals(case_.dtype, shape, case_.input_size);
  if (case_.values != Values::kEven) inputs = with_one_sign(inputs, case_.values);
  x_.write(inputs);
  if (seed % 2 == 1) std::ranges::reverse(case_.counts);
  set_counts(case_.counts);
  if ((case_.flags & KL_MATMUL_ACCUMULATE) != 0) {
    before_ = random.normals(before_.dtype, before_.shape);
  } else {
    std::ranges::fill(before_.bytes, std::byte{0xFF});
  }
  if (!case_.x_encoding) {
    expect_product_of(inputs);
  } else if (asks_for_runs(case_)) {
    expect_product_of(session_.is_gpu() ? inputs : through_runs(inputs));
  } else if (case_.x_encoding->format == "int8" && !case_.x_is_stored) {
    expect_product_of(through_int8(inputs, case_.threshold));
  } else {
    if (allows_fp8(case_)) {
      expect_product_of(inputs);
      unrounded_ = exact_;
    }
    const HostQuantized codes = quantize_on_host(suite_.reference(), inputs.tensor(), *case_.x_encoding);
    if (codes_) codes_->write(codes);
    expect_product_of(dequantize_on_host(suite_.reference(), codes.view(), KL_F32));
  }
  reset_output();
}

void PlacedProduct::expect_product_of(const HostArray& inputs) {
  // 8-bit products are exact, but FP8 sums have few bits and the outliers are added to a rounded y.
  const bool is_exact = case_.x_encoding && case_.x_encoding->format == "int8" && case_.threshold == 0;
  const int32_t of_floats = rounds_input(case_) && case_.dtype == KL_F32 ? KL_BF16 : case_.dtype;
  const int32_t of_codes = is_exact ? KL_F32 : (allows_fp8(case_) ? KL_BF16 : before_.dtype);
  exact_ = ExactProduct(case_.x_encoding && !asks_for_runs(case_) ? of_codes : of_floats, case_.rows,
                        case_.values != Values::kEven);
  int64_t first = 0;
  for (int64_t expert = 0; expert < experts_of(case_); ++expert) {
    const int64_t tokens = case_.counts.empty() ? case_.tokens : case_.counts[expert];
    const HostArray bias = rows_of(biases_, expert, 1);
    exact_.append(rows_of(inputs, first, tokens), rows_of(weights_, expert * case_.rows, case_.rows), &bias);
    first += tokens;
  }
  if ((case_.flags & KL_MATMUL_ACCUMULATE) != 0) exact_.add(before_);
}

void PlacedProduct::set_counts(const std::vector<int64_t>& counts) const {
  HostArray stored(counts_.tensor()->dtype, {std::ssize(counts)});
  const int64_t size = element_bytes(stored.dtype);
  for (int64_t i = 0; i < std::ssize(counts); ++i) std::memcpy(&stored.bytes[i * size], &counts[i], size);
  counts_.write(stored);
}

void PlacedProduct::reset_output() const { y_.write(before_); }

kl_status PlacedProduct::queue(const kl_call& call) const {
  return codes_ ? check::queue<kl_matmul_quantized, kl_matmul_quantized_plan>(session_, call, codes_->view(), &w_,
                                                                              y_.tensor(), &options_)
                : check::queue<kl_matmul, kl_matmul_plan>(session_, call, x_.tensor(), &w_, y_.tensor(), &options_);
}

kl_status PlacedProduct::queue_split(const kl_call& call, int64_t split_k) const {
  return codes_ ? queue_planned<kl_matmul_quantized_plan>(session_, call, split_k, codes_->view(), &w_, y_.tensor(),
                                                          &options_)
                : queue_planned<kl_matmul_plan>(session_, call, split_k, x_.tensor(), &w_, y_.tensor(), &options_);
}

void PlacedProduct::expect_right(const HostArray& y) const {
  const bool is_unrounded = unrounded_ && unrounded_->relative_error(y) < exact_.relative_error(y);
  (is_unrounded ? *unrounded_ : exact_).expect_close(y);
}

void run_product_case(Suite& suite, const Session& session, const ProductCase& each) {
  constexpr int64_t kSmall = 400000;  // Weights.
  if (suite.pass().small_only && each.rows * each.columns > kSmall) return;
  const PlacedProduct product(suite, session, each);
  suite.run_on_each(product.kernels(), each.text(), [&](const std::string& kernel) {
    const auto multiply = [&](uint32_t flags) {
      product.reset_output();
      kl::check(product.queue(session.call(kernel, flags)));
      return product.output();
    };
    const HostArray first = multiply(0);
    product.expect_right(first);
    if (session.is_gpu()) expect_same_bytes("a second call's y", multiply(KL_CALL_WEIGHTS_READY).bytes, first.bytes);
  });
}

}  // namespace kernlet::check
