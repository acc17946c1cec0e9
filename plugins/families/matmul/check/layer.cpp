#include "plugins/families/matmul/check/layer.hpp"

#include <cmath>
#include <cstring>

namespace kernlet::check {
namespace {

// As the models' own code has it, and not as the backends arrange it.
double activated(const LayerCase& each, double gate, double up) {
  const bool is_gpt_oss = each.activation == KL_ACTIVATION_GPT_OSS;
  const double limit = each.limit != 0 ? each.limit : (is_gpt_oss ? 7 : INFINITY);
  gate = std::min(gate, limit);
  up = std::clamp(up, -limit, limit);
  const double cubic = std::sqrt(2 / std::acos(-1.0)) * (gate + 0.044715 * gate * gate * gate);
  switch (each.activation) {
    case KL_ACTIVATION_GELU: return gate / 2 * (1 + std::erf(gate / std::sqrt(2.0))) * up;
    case KL_ACTIVATION_GELU_TANH: return gate / 2 * (1 + std::tanh(cubic)) * up;
    case KL_ACTIVATION_GPT_OSS: return gate / (1 + std::exp(-1.702 * gate)) * (up + 1);
    default: return gate / (1 + std::exp(-gate)) * up;
  }
}

std::vector<int64_t> choices_of(const LayerCase& each, Random& random) {
  std::vector<int64_t> choices(each.tokens * each.slots);
  for (int64_t& expert : choices)
    expert = each.routing == Routing::kOneExpert ? each.experts - 1 : random.below(each.experts);
  for (int64_t i = 0; each.routing == Routing::kSomeNone && i < std::ssize(choices); ++i) {
    if (i % 4 == 0 || i / each.slots == 1) choices[i] = -1;
  }
  if (each.routing == Routing::kFaulty) choices.end()[-each.slots] = each.tokens % 2 == 0 ? each.experts : -2;
  return choices;
}

class PlacedLayer {
 public:
  PlacedLayer(Suite& suite, const Session& session, const LayerCase& each)
      : session_(session),
        case_(each),
        random_(each.tokens + each.columns),
        choices_(choices_of(each, random_)),
        inputs_(random_.normals(each.dtype,
                                each.call == LayerCall::kIndexedByChoice ? Shape{each.tokens, each.slots, each.columns}
                                                                         : Shape{each.tokens, each.columns},
                                2)),
        weights_(random_.normals(each.slots % 2 == 0 ? KL_F32 : each.dtype, {each.tokens, each.slots})),
        x_(session, suite.place(each.place), inputs_, each.gap),
        y_(session, suite.place(each.place), each.dtype, output_shape(), each.gap),
        indices_(session, suite.place(each.place), each.tokens % 2 == 0 ? KL_I32 : KL_I64, weights_.shape),
        routing_(session, suite.place(each.place), weights_) {
    HostArray stored(indices_.tensor()->dtype, weights_.shape);
    const int64_t size = element_bytes(stored.dtype);
    for (int64_t i = 0; i < stored.count(); ++i) std::memcpy(&stored.bytes[i * size], &choices_[i], size);
    indices_.write(stored);
    const auto place = [&](const Encoding& encoding, int64_t rows, int64_t columns) {
      const Shape shape = each.call == LayerCall::kGated ? Shape{rows, columns} : Shape{each.experts, rows, columns};
      return std::make_unique<PlacedMatrix>(suite, session, each.place, encoding, each.dtype, shape, each.has_biases,
                                            random_);
    };
    first_ = place(each.encoding, each.hidden * (has_gate() && each.up_rows != UpRows::kApart ? 2 : 1), each.columns);
    if (has_gate() && each.up_rows == UpRows::kApart) up_ = place(each.up_encoding, each.hidden, each.columns);
    if (each.call == LayerCall::kExperts) down_ = place(each.down_encoding, output_shape().back(), each.hidden);
  }

  [[nodiscard]] std::vector<std::string> kernels() const {
    std::vector<std::string> kernels;
    const auto add = [&](const char* operation) {
      std::ranges::copy(session_.kernels(operation), std::back_inserter(kernels));
    };
    if (has_gate()) add("apply_gate");
    for (const char* operation : {"sort_choices", "spread_rows", "combine_rows"}) {
      if (case_.call != LayerCall::kGated) add(operation);
    }
    return case_.tokens > 0 ? kernels : std::vector<std::string>{};
  }

  [[nodiscard]] HostArray output_of(const kl_call& call) const {
    HostArray before(case_.dtype, output_shape());
    std::ranges::fill(before.bytes, std::byte{0x77});
    y_.write(before);
    if (case_.routing != Routing::kFaulty) {
      kl::check(queue(call));
    } else {
      expect_report(session_, KL_CAUSE_BAD_INDEX, (case_.tokens - 1) * case_.slots, [&](kl_call reporting) {
        reporting.kernel = call.kernel;
        return queue(reporting);
      });
    }
    return y_.read();
  }

  void expect_right(const HostArray& y) const {
    const int products = case_.call == LayerCall::kExperts ? 3 : 2;
    expect_rows(y, case_.rounds_input ? KL_BF16 : case_.dtype, products, [&](int64_t row) { return wanted_row(row); });
  }

 private:
  [[nodiscard]] bool has_gate() const { return case_.call == LayerCall::kGated || case_.call == LayerCall::kExperts; }
  [[nodiscard]] Shape output_shape() const {
    if (!has_gate()) return {case_.tokens, case_.slots, case_.hidden};
    return {case_.tokens, case_.call == LayerCall::kGated ? case_.hidden : case_.columns / 4 + 3};
  }

  kl_status queue(const kl_call& call) const {
    const uint32_t flags = case_.rounds_input ? KL_MATMUL_ROUND_INPUT : 0;
    if (!has_gate()) {
      auto options = sized<kl_matmul_options>();
      options.flags = flags;
      options.bias = first_->bias();
      return check::queue<kl_matmul_indexed, kl_matmul_indexed_plan>(session_, call, x_.tensor(), indices_.tensor(),
                                                                     first_->view(), y_.tensor(), &options);
    }
    const kl_gated_options options{sizeof(options),
                                   flags | (case_.up_rows == UpRows::kInterleaved ? KL_GATED_INTERLEAVED : 0),
                                   case_.activation,
                                   0,
                                   case_.limit,
                                   0,
                                   first_->bias(),
                                   up_ ? up_->bias() : kl_tensor{},
                                   down_ ? down_->bias() : kl_tensor{}};
    const kl_quantized* up = up_ ? up_->view() : nullptr;
    if (!down_)
      return check::queue<kl_matmul_gated, kl_matmul_gated_plan>(session_, call, x_.tensor(), first_->view(), up,
                                                                 y_.tensor(), &options);
    return check::queue<kl_experts, kl_experts_plan>(session_, call, x_.tensor(), indices_.tensor(), routing_.tensor(),
                                                     first_->view(), up, down_->view(), y_.tensor(), &options);
  }

  [[nodiscard]] std::vector<double> gated(int64_t token, int64_t expert) const {
    const std::vector<double> x = row_of(inputs_, token);
    std::vector<double> both = first_->times(x, expert);
    if (up_) std::ranges::copy(up_->times(x, expert), std::back_inserter(both));
    std::vector<double> hidden(case_.hidden);
    for (int64_t i = 0; i < case_.hidden; ++i) {
      const bool in_turns = case_.up_rows == UpRows::kInterleaved;
      hidden[i] = activated(case_, both[in_turns ? 2 * i : i], both[in_turns ? 2 * i + 1 : case_.hidden + i]);
    }
    return hidden;
  }

  [[nodiscard]] std::vector<double> wanted_row(int64_t row) const {
    if (case_.call == LayerCall::kGated) return gated(row, 0);
    const int64_t summed = down_ ? case_.slots : 1;
    std::vector<double> sums(output_shape().back());
    for (int64_t choice = row * summed; choice < (row + 1) * summed; ++choice) {
      const int64_t expert = choices_[choice];
      if (expert < -1 || expert >= case_.experts) return {};
      if (expert == -1) continue;
      if (!down_)
        return first_->times(row_of(inputs_, case_.call == LayerCall::kIndexed ? row / case_.slots : row), expert);
      const std::vector<double> own = down_->times(gated(row, expert), expert);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weights_.at(choice) * own[i];
    }
    return sums;
  }

  const Session& session_;
  const LayerCase& case_;
  Random random_;
  std::vector<int64_t> choices_;
  HostArray inputs_;
  HostArray weights_;  // The router's.
  GuardedArray x_;
  GuardedArray y_;
  GuardedArray indices_;
  GuardedArray routing_;
  std::unique_ptr<PlacedMatrix> first_;
  std::unique_ptr<PlacedMatrix> up_;
  std::unique_ptr<PlacedMatrix> down_;
};

}  // namespace

PlacedMatrix::PlacedMatrix(Suite& suite, const Session& session, Place place, const Encoding& encoding, int32_t dtype,
                           const Shape& shape, bool has_bias, Random& random)
    : rows_(shape.end()[-2]),
      decoded_(random.normals(encoding.format == "dense" ? dtype : KL_F32, shape, 0.1F)),
      biases_(random.normals(dtype, Shape(shape.begin(), shape.end() - 1), has_bias ? 1 : 0)),
      view_(sized<kl_quantized>()) {
  if (has_bias) bias_.emplace(session, suite.place(place), biases_);
  if (encoding.format == "dense") {
    view_.view = *dense_.emplace(session, suite.place(place), decoded_).tensor();
    return;
  }
  const HostQuantized encoded = sample_weights(suite.reference(), decoded_, encoding, random);
  view_ = *quantized_.emplace(session, suite.place(place), encoded).view();
  decoded_ = dequantize_on_host(suite.reference(), encoded.view(), KL_F32);
}

std::vector<double> PlacedMatrix::times(std::span<const double> x, int64_t expert) const {
  std::vector<double> sums(rows_);
  for (int64_t row = 0; row < rows_; ++row) {
    sums[row] = biases_.at(expert * rows_ + row);
    for (int64_t i = 0; i < std::ssize(x); ++i)
      sums[row] += x[i] * decoded_.at((expert * rows_ + row) * std::ssize(x) + i);
  }
  return sums;
}

std::vector<double> row_of(const HostArray& array, int64_t row) {
  std::vector<double> values(array.shape.back());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = array.at(row * std::ssize(values) + i);
  return values;
}

void expect_rows(const HostArray& y, int32_t dtype, int products,
                 const std::function<std::vector<double>(int64_t row)>& wanted) {
  for (int64_t row = 0; row * y.shape.back() < y.count(); ++row) {
    const std::vector<double> got = row_of(y, row);
    const std::vector<double> own = wanted(row);
    if (own.empty()) {
      expect(std::ranges::all_of(got, [](double value) { return std::isnan(value); }),
             "row {} of y has a number; expected NaN", row);
    } else if (got != own) {
      const double error = relative_error(got, own);
      const double allowed = products * error_limit(dtype);
      expect(error <= allowed, "row {} of y has a relative error of {:.3g}; expected at most {:.3g}", row, error,
             allowed);
    }
  }
}

std::string LayerCase::text() const {
  constexpr const char* kCalls[] = {"a gate", "a product by index", "a product by index for each choice",
                                    "a layer of experts"};
  constexpr const char* kRoutings[] = {"", ", all on one expert", ", some on no expert", ", with a bad index"};
  return formatted("{} of {} by {} with M={} N={} K={}{}", kCalls[static_cast<int>(call)], dtype_name(dtype),
                   encoding.text(), tokens, hidden, columns, kRoutings[static_cast<int>(routing)]);
}

void run_layer_case(Suite& suite, const Session& session, const LayerCase& each) {
  const PlacedLayer layer(suite, session, each);
  suite.run_on_each(layer.kernels(), each.text(), [&](const std::string& kernel) {
    const HostArray first = layer.output_of(session.call(kernel));
    layer.expect_right(first);
    if (session.is_gpu())
      expect_same_bytes("a second call's y", layer.output_of(session.call(kernel, KL_CALL_WEIGHTS_READY)).bytes,
                        first.bytes);
  });
}

}  // namespace kernlet::check
