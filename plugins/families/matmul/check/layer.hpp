// One call of layers.h, with random operands and its result in float64.
#pragma once

#include <optional>

#include "plugins/families/matmul/check/cases.hpp"

namespace kernlet::check {

// A matrix [N, K] or experts [E, N, K], perhaps with a bias.
class PlacedMatrix {
 public:
  PlacedMatrix(Suite& suite, const Session& session, Place place, const Encoding& encoding, int32_t dtype,
               const Shape& shape, bool has_bias, Random& random);

  [[nodiscard]] const kl_quantized* view() const { return &view_; }
  [[nodiscard]] kl_tensor bias() const { return bias_ ? *bias_->tensor() : kl_tensor{}; }
  [[nodiscard]] std::vector<double> times(std::span<const double> x, int64_t expert = 0) const;

 private:
  int64_t rows_;
  HostArray decoded_;
  HostArray biases_;
  std::optional<GuardedArray> bias_;
  std::optional<GuardedArray> dense_;
  std::optional<GuardedQuantized> quantized_;
  kl_quantized view_;
};

std::vector<double> row_of(const HostArray& array, int64_t row);

// Each row of y must be within `products` times a product's error of the row that `wanted` gives, or NaN where that is
// empty. `dtype` is the coarsest type on the way.
void expect_rows(const HostArray& y, int32_t dtype, int products,
                 const std::function<std::vector<double>(int64_t row)>& wanted);

enum class LayerCall : uint8_t { kGated, kIndexed, kIndexedByChoice, kExperts };
enum class UpRows : uint8_t { kApart, kAfterGate, kInterleaved };
// The faulty one has an index out of range in the last token's first choice.
enum class Routing : uint8_t { kEven, kOneExpert, kSomeNone, kFaulty };

struct LayerCase {
  LayerCall call = LayerCall::kExperts;
  int64_t tokens = 1;
  int64_t columns = 256;
  int64_t hidden = 64;  // The outputs of a gate, or of an indexed product.
  int64_t experts = 12;
  int64_t slots = 3;
  Encoding encoding = {"q4_0"};
  Encoding up_encoding = encoding;
  Encoding down_encoding = encoding;
  int32_t dtype = KL_BF16;
  UpRows up_rows = UpRows::kApart;
  int32_t activation = KL_ACTIVATION_SILU;
  float limit = 0;
  bool has_biases = false;
  bool rounds_input = false;
  Routing routing = Routing::kEven;
  Place place = {};
  int64_t gap = 0;  // Between the rows of x, and of y.

  [[nodiscard]] std::string text() const;
};

// Checks it on the backend's own choice, which may be fused, and step by step with each of the steps' kernels forced.
void run_layer_case(Suite& suite, const Session& session, const LayerCase& each);

}  // namespace kernlet::check
