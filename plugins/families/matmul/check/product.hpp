// One product, with random operands and its result in float64.
#pragma once

#include <optional>

#include "plugins/families/matmul/check/cases.hpp"

namespace kernlet::check {

// All but the first have inputs of one sign, as after a ReLU, so that rounding errors of the weights do not cancel.
enum class Values : uint8_t {
  kEven,            // Normal, of either sign.
  kOneSigned,       // The weights are normal, and small.
  kOutlierColumns,  // Each 128th column of w is 40 times as large, and that of x is nearly 0.
  kGrowing,         // Along K the weights grow by 2^12, up to `weight_size`.
  kPruned           // Those columns of x are 0, and most other weights are too. In every fourth row, all are.
};

struct ProductCase {
  int64_t tokens = 0;
  int64_t rows = 0;        // The outputs of a token.
  int64_t columns = 0;     // The terms of each.
  Encoding encoding = {};  // The format may also be "dense".
  int32_t dtype = KL_F16;
  Place place = {};
  int64_t gap = 0;           // Between the rows of x, of y and of dense weights.
  int32_t output_dtype = 0;  // 0: that of x. It is also the bias's type, and only these cases have one.
  int32_t weight_dtype = 0;  // Of dense weights. 0: that of x.
  float input_size = 1;
  uint32_t flags = 0;
  std::vector<int64_t> counts = {};  // With experts. They add up to `tokens`.
  std::optional<Encoding> x_encoding = {};
  bool x_is_stored = false;  // In that encoding, and not quantized by the call.
  float threshold = 0;
  Values values = Values::kEven;
  float weight_size = 1;

  [[nodiscard]] std::string text() const;
};

class PlacedProduct {
 public:
  PlacedProduct(Suite& suite, const Session& session, const ProductCase& given);

  // The kernels that are named after its operands.
  [[nodiscard]] std::vector<std::string> kernels() const;
  // Gives the operands new values, in the same places.
  void set_inputs(uint64_t seed);
  void set_counts(const std::vector<int64_t>& counts) const;
  // Poisons y, or gives it the values to add to.
  void reset_output() const;
  void zero_output() const { y_.write(HostArray(before_.dtype, before_.shape)); }
  kl_status queue(const kl_call& call) const;
  // From a plan with that split-K.
  kl_status queue_split(const kl_call& call, int64_t split_k) const;
  [[nodiscard]] HostArray output() const { return y_.read(); }
  void expect_right(const HostArray& y) const;

 private:
  void expect_product_of(const HostArray& inputs);

  Suite& suite_;
  const Session& session_;
  ProductCase case_;
  HostArray weights_;  // Decoded, as [experts * rows, columns].
  HostArray biases_;
  HostArray before_;
  GuardedArray x_;
  GuardedArray y_;
  GuardedArray bias_;
  GuardedArray counts_;
  std::optional<GuardedArray> dense_;
  std::optional<GuardedQuantized> quantized_;
  std::optional<GuardedQuantized> codes_;
  kl_quantized w_;
  kl_matmul_options options_;
  ExactProduct exact_;
  std::optional<ExactProduct> unrounded_;  // Where the call is free to leave x as it is.
};

// Checks it on the backend's own choice of kernel, and on every other that takes it.
void run_product_case(Suite& suite, const Session& session, const ProductCase& each);

}  // namespace kernlet::check
