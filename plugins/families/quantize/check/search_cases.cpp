// A search by importance, and rounding with feedback: the reference's bytes, and what each promises about the error.
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "plugins/families/quantize/check/cases.hpp"

namespace kernlet::check {
namespace {

// Heavy tails, as a model's weights have.
HostArray weights_like(int32_t dtype, const Shape& shape, Random& random) {
  HostArray values(dtype, shape);
  for (int64_t i = 0, count = values.count(); i < count; ++i)
    values.set(i, 0.02F * random.normal() * (random.below(40) == 0 ? 4.0F : 1.0F));
  return values;
}

// Over four orders of magnitude, and some columns have none.
HostArray importance_like(const Shape& shape, Random& random) {
  HostArray importance(KL_F32, shape);
  for (int64_t i = 0; i < importance.count(); ++i)
    importance.set(i, random.below(16) == 0 ? 0 : std::ldexp(3.0F, static_cast<int>(random.below(14))));
  return importance;
}

kl_quantize_options options_with(const kl_tensor& importance) {
  auto options = sized<kl_quantize_options>();
  options.importance = importance;
  return options;
}

void importance_case(Suite& suite, const Session& session, const Encoding& encoding, int32_t dtype, bool is_by_matrix) {
  constexpr int64_t kMatrices = 3;
  const int64_t rows = std::max(encoding.block_rows, 7);
  const int64_t columns = round_up<int64_t>(462, format_named(encoding.format).column_multiple);
  Random random(11);
  const HostArray values = weights_like(dtype, {kMatrices, rows, columns}, random);
  const HostArray importance = importance_like(is_by_matrix ? Shape{kMatrices, columns} : Shape{columns}, random);
  const Place place = suite.place({.exact = true});
  const GuardedArray x(session, place, values);
  const GuardedArray given(session, place, importance);
  const GuardedQuantized q(session, place, describe_quantized(values.tensor(), encoding));
  const kl_quantize_options options = options_with(*given.tensor());
  kl::check(queue<kl_quantize, kl_quantize_plan>(session, session.call(), x.tensor(), q.view(), &options));
  session.synchronize();
  const HostQuantized result = q.read();
  const kl_quantize_options on_host = options_with(importance.tensor());
  expect_same_parts(result, quantize_on_host(suite.reference(), values.tensor(), encoding, &on_host));

  const auto weighted_error = [&](const HostQuantized& each) {
    const HostArray decoded = dequantize_on_host(suite.reference(), each.view(), KL_F32);
    double sum = 0;
    for (int64_t i = 0, count = values.count(); i < count; ++i) {
      const double miss = decoded.at(i) - values.at(i);
      sum += miss * miss * importance.at((is_by_matrix ? i / (rows * columns) * columns : 0) + i % columns);
    }
    return sum;
  };
  const double without = weighted_error(quantize_on_host(suite.reference(), values.tensor(), encoding));
  expect(weighted_error(result) < without, "the weighted error is {}, and {} without the importance",
         weighted_error(result), without);
}

void bad_importance_case(Suite& suite, const Session& session, float bad) {
  Random random(12);
  const HostArray values = weights_like(KL_BF16, {2, 5, 512}, random);
  HostArray importance = importance_like({2, 512}, random);
  for (const int64_t index : {700, 1023}) importance.set(index, bad);
  const GuardedArray x(session, suite.place({}), values);
  const GuardedArray given(session, suite.place({}), importance);
  const GuardedQuantized q(session, suite.place({}), describe_quantized(values.tensor(), {"q4_k"}));
  const kl_quantize_options options = options_with(*given.tensor());
  expect_report(session, KL_CAUSE_BAD_IMPORTANCE, 700, [&](const kl_call& call) {
    return queue<kl_quantize, kl_quantize_plan>(session, call, x.tensor(), q.view(), &options);
  });
}

class RoundingCase {
 public:
  RoundingCase(Suite& suite, const Session& session, const Encoding& encoding)
      : suite_(suite),
        session_(session),
        together_(encoding.format.starts_with("iq3") ? 8 : 1),
        width_(round_up<int64_t>(334, format_named(encoding.format).column_multiple)),
        values_(weights_like(KL_F32, {kRows, width_}, random_)),
        before_(search_on_host(suite.reference(), values_.tensor(), encoding)),
        feedback_(random_.normals(KL_F32, {kCount, kCount}, 0.2F)) {
    std::vector<int32_t> groups(width_ / together_);
    std::iota(groups.begin(), groups.end(), 0);
    for (int64_t i = 0; i < kCount; ++i) {
      const int64_t group = i / together_;
      if (i % together_ == 0) std::swap(groups[group], groups[group + random_.below(std::ssize(groups) - group)]);
      columns_.push_back(static_cast<int32_t>(groups[group] * together_ + i % together_));
      feedback_.set(i * (kCount + 1), 1 + static_cast<float>(random_.below(5)));
      for (int64_t row = 0; row < kRows; ++row) x_.set(row * kCount + i, values_.at(row * width_ + columns_[i]));
    }
  }

  void run(const std::string& kernel) const {
    const auto [q, y] = round(session_, [&](const auto& body) { kl::check(body(session_.call(kernel))); });
    const Session reference(cpu_context());
    const auto [wanted_q, wanted_y] = round(reference, [&](const auto& body) { kl::check(body(reference.call())); });
    expect_same_parts(q, wanted_q);
    expect_same_values(y, wanted_y);

    HostArray old_values = dequantize_on_host(suite_.reference(), before_.view(), KL_F32);
    const HostArray new_values = dequantize_on_host(suite_.reference(), q.view(), KL_F32);
    double new_misses = 0;
    double old_misses = 0;
    for (int64_t i = 0; i < y.count(); ++i) {
      const int64_t at = i / kCount * width_ + columns_[i % kCount];
      expect(std::abs(y.at(i) - new_values.at(at)) < 1e-7, "y[{}] is {}, and q holds {}", i, y.at(i),
             new_values.at(at));
      const double target = target_at(y, i);
      const double miss = std::abs(y.at(i) - target);
      const double old_miss = std::abs(old_values.at(at) - target);
      expect(together_ > 1 || miss <= old_miss + 1e-6, "y[{}] is {}, but {} is nearer to {}", i, y.at(i),
             old_values.at(at), target);
      new_misses += miss * miss;
      old_misses += old_miss * old_miss;
      old_values.set(at, new_values.at(at));
    }
    expect(new_misses < old_misses, "the squared misses add up to {}, and did to {}", new_misses, old_misses);
    expect_same_values(new_values, old_values);  // No other column has changed.
  }

  void run_with_bad_column() {
    columns_[kCount - 1] = static_cast<int32_t>(width_);
    expect_fault(KL_CAUSE_BAD_INDEX, kCount - 1, kCount - 1);
  }

  void run_with_infinity() {
    x_.set(5 * kCount - 1, std::numeric_limits<float>::infinity());
    expect_fault(KL_CAUSE_NOT_FINITE, 5 * kCount - 1, 5 * kCount - 1);
  }

 private:
  static constexpr int64_t kRows = 11;
  static constexpr int64_t kCount = 72;
  using Body = std::function<kl_status(const kl_call&)>;

  [[nodiscard]] std::pair<HostQuantized, HostArray> round(const Session& session,
                                                          const std::function<void(const Body&)>& make_call) const {
    HostArray order(KL_I32, {kCount});
    std::memcpy(order.bytes.data(), columns_.data(), order.bytes.size());
    const Place place = suite_.place({.exact = true});
    const GuardedArray x(session, place, x_);
    const GuardedArray columns(session, place, order);
    const GuardedArray feedback(session, place, feedback_);
    const GuardedQuantized q(session, place, before_);
    const GuardedArray y(session, place, KL_F32, x_.shape);
    make_call([&](const kl_call& call) {
      return queue<kl_round_columns, kl_round_columns_plan>(session, call, x.tensor(), columns.tensor(),
                                                            feedback.tensor(), q.view(), y.tensor(), nullptr);
    });
    session.synchronize();
    return {q.read(), y.read()};
  }

  [[nodiscard]] double target_at(const HostArray& y, int64_t index) const {
    const int64_t column = index % kCount;
    double target = x_.at(index);
    for (int64_t from = 0; from < column - column % together_; ++from)
      target +=
          double{x_.at(index - column + from) - y.at(index - column + from)} * feedback_.at(from * kCount + column);
    return target;
  }

  void expect_fault(int32_t cause, int64_t index, int64_t spoiled) const {
    const auto [q, y] = round(session_, [&](const Body& body) { expect_report(session_, cause, index, body); });
    expect(std::isnan(y.at(spoiled)) && std::isfinite(y.at(0)), "y is {} there, and {} at first", y.at(spoiled),
           y.at(0));
  }

  Suite& suite_;
  const Session& session_;
  Random random_{13};
  int64_t together_;
  int64_t width_;
  HostArray values_;
  HostQuantized before_;
  HostArray feedback_;
  HostArray x_{KL_F32, {kRows, kCount}};
  std::vector<int32_t> columns_;
};

}  // namespace

void search_cases(Suite& suite, const Session& session) {
  size_t turn = 0;
  for (const Encoding& encoding : awkward_encodings()) {
    if (!can_search(encoding)) continue;
    const int32_t dtype = kFloatTypes[turn % 3];
    const bool is_by_matrix = turn++ % 2 == 0;
    suite.run(formatted("quantize {} to {} by importance", dtype_name(dtype), encoding.text()),
              [&] { importance_case(suite, session, encoding, dtype, is_by_matrix); });
    suite.run_on_each(session.kernels("round_columns"), "round columns of " + encoding.text(),
                      [&](const std::string& kernel) { RoundingCase(suite, session, encoding).run(kernel); });
  }
  for (const float bad : {-1.0F, std::numeric_limits<float>::quiet_NaN(), std::numeric_limits<float>::infinity()})
    suite.run(formatted("an importance of {}", bad), [&] { bad_importance_case(suite, session, bad); });
  suite.run("round a column out of range", [&] { RoundingCase(suite, session, {"q4_k"}).run_with_bad_column(); });
  suite.run("round an infinite value", [&] { RoundingCase(suite, session, {"nf4"}).run_with_infinity(); });
}

}  // namespace kernlet::check
