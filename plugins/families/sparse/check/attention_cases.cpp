// The sparse softmax, and attention.
#include <cmath>

#include "core/formats/sparse/elements.hpp"
#include "plugins/families/sparse/check/operands.hpp"

namespace kernlet::check {
namespace {

constexpr int64_t kHiddenRow = 3;

// It hides a fifth of the values, and all of one row.
Numbers random_mask(Random& random, const Entries& entries, int64_t batches) {
  const int64_t each = entries.count() * entries.vector_length;
  Numbers mask(batches * each);
  for (int64_t batch = 0; batch < batches; ++batch) {
    entries.for_each_value([&](int64_t place, int64_t row, int64_t) {
      mask[batch * each + place] = row != kHiddenRow && random.below(5) > 0 ? 1 : 0;
    });
  }
  return mask;
}

struct SoftmaxCase {
  int32_t vector_length;
  int32_t x_dtype;
  int32_t y_dtype;
  bool is_scaled;  // x and y have scales, and the columns have factors.
  bool is_masked;
  int64_t columns = 150;
};

// Scores far apart, and in the last row infinitely so.
Numbers random_scores(Random& random, const Entries& entries, int32_t dtype, const Shape& shape) {
  Numbers scores = numbers_of(random.normals(dtype == KL_I32 ? KL_F32 : dtype, shape, 40));
  if (dtype == KL_I32) return numbers_of(array_of(dtype, shape, scores));
  entries.for_each_value([&](int64_t place, int64_t row, int64_t column) {
    if (row == entries.rows - 1 && column % 2 == 0) scores[place] = -HUGE_VAL;
  });
  return scores;
}

void softmax_case(const Session& session, Place place, const SoftmaxCase& each, const std::string& kernel) {
  constexpr int64_t kRows = 27;
  constexpr int64_t kBatches = 2;
  constexpr double kScale = 0.125;
  Random random(each.vector_length);
  const Entries entries = uneven_entries(random, kRows, each.columns, each.vector_length, 0.3);
  const int64_t count = entries.count() * each.vector_length;
  const Shape shape = {kBatches, entries.count(), each.vector_length};
  const int32_t scale_dtype = each.is_scaled ? KL_F32 : 0;
  const Numbers x = random_scores(random, entries, each.x_dtype, shape);
  const Numbers mask = each.is_masked ? random_mask(random, entries, kBatches) : Numbers(x.size(), 1);
  const Numbers x_scales = each.is_scaled ? random_scales(random, kRows) : Numbers(kRows, 1);
  const Numbers factors = each.is_scaled ? random_scales(random, each.columns) : Numbers(each.columns, 1);

  const GuardedEntries pattern(session, place, entries);
  const GuardedNumbers placed[] = {{session, aligned(place), each.x_dtype, shape, x},
                                   {session, place, scale_dtype, {kRows}, x_scales},
                                   {session, aligned(place), each.is_masked ? KL_U8 : 0, shape, mask},
                                   {session, place, scale_dtype, {each.columns}, factors}};
  const GuardedNumbers y(session, aligned(place), each.y_dtype, shape);
  const GuardedNumbers y_scales(session, place, scale_dtype, {kBatches, kRows});
  const kl_sparse input = pattern.with(placed[0].tensor(), placed[1].tensor());
  const kl_sparse_softmax_options options{sizeof(options), 0, kScale, placed[2].tensor(), placed[3].tensor()};
  const kl_call call = session.call(kernel);
  kl::check(queue<kl_sparse_softmax, kl_sparse_softmax_plan>(session, call, &input, &y.tensor(),
                                                             each.is_scaled ? &y_scales.tensor() : nullptr, &options));
  session.synchronize();
  const Numbers got = y.take();
  const Numbers got_scales = each.is_scaled ? y_scales.take() : Numbers(kBatches * kRows, 1);

  const double half_a_code = sparse::is_integer(each.y_dtype) ? 0.5 / ((1 << sparse::bits_in(each.y_dtype)) - 1) : 0;
  for (int64_t batch = 0; batch < kBatches; ++batch) {
    Numbers scores(count);
    entries.for_each_value([&](int64_t at, int64_t row, int64_t) {
      scores[at] = mask[batch * count + at] != 0 ? kScale * x_scales[row] * x[batch * count + at] : -HUGE_VAL;
    });
    Numbers wanted = exact_softmax(entries, scores);
    Numbers peaks(kRows);
    entries.for_each_value([&](int64_t at, int64_t row, int64_t column) {
      peaks[row] = std::max(peaks[row], wanted[at] *= factors[column]);
    });
    entries.for_each_value([&](int64_t at, int64_t row, int64_t) {
      const double value = got[batch * count + at] * got_scales[batch * kRows + row];
      const double allowed = 2e-5 * wanted[at] + half_a_code * peaks[row] + 2 * rounding_of(each.y_dtype, wanted[at]);
      expect(std::abs(value - wanted[at]) <= allowed, "value {} of row {} is {}; expected {} within {:.3g}", at, row,
             value, wanted[at], allowed);
    });
  }
}

// A NaN or an infinity spoils its own row, and no other.
void not_finite_case(const Session& session, Place place, int32_t y_dtype) {
  const Entries entries{4, 2, 4, {0, 2}, {0, 1}};
  const GuardedEntries pattern(session, place, entries);
  const GuardedNumbers x(session, aligned(place), KL_F32, {2, 4},
                         Numbers{NAN, 1, 7, -HUGE_VAL, 1, INFINITY, 7, -HUGE_VAL});
  const GuardedNumbers y(session, aligned(place), y_dtype, {2, 4});
  const GuardedNumbers y_scales(session, place, KL_F32, {4});
  const bool has_scales = sparse::is_integer(y_dtype);
  const kl_sparse input = pattern.with(x.tensor());
  const kl_call call = session.call();
  kl::check(queue<kl_sparse_softmax, kl_sparse_softmax_plan>(session, call, &input, &y.tensor(),
                                                             has_scales ? &y_scales.tensor() : nullptr, nullptr));
  session.synchronize();
  Numbers got = y.take();
  const Numbers scales = has_scales ? y_scales.take() : Numbers(4, 1);
  for (size_t i = 0; i < got.size(); ++i) got[i] *= scales[i % 4];
  const Numbers wanted = {NAN, NAN, 0.5, 0, NAN, NAN, 0.5, 0};
  ExactSums{wanted, wanted}.expect_close(got, KL_F32, KL_F32);
}

void faulty_entries_case(const Session& session, Place place, bool attends) {
  Random random(1);
  const Entries sound = uneven_entries(random, 22, 60, 4, 0.3);
  const GuardedNumbers x(session, place, KL_F32, {sound.count(), 4}, Numbers(4 * sound.count()));
  const GuardedNumbers q(session, place, KL_F16, {22, 16}, Numbers(size_t{22} * 16));
  const GuardedNumbers k(session, place, KL_F16, {60, 16}, Numbers(size_t{60} * 16));
  const GuardedNumbers y(session, place, KL_F32, attends ? Shape{22, 16} : Shape{sound.count(), 4});
  expect_faults_reported(session, sound, KL_I32, y, !attends, [&](const Entries& faulty, const kl_call& call) {
    const GuardedEntries pattern(session, place, faulty);
    const kl_sparse input = pattern.with(attends ? kl_tensor{} : x.tensor());
    const kl_status status =
        attends
            ? queue<kl_sparse_attention, kl_sparse_attention_plan>(session, call, &q.tensor(), &k.tensor(), &k.tensor(),
                                                                   &input, &y.tensor(), nullptr)
            : queue<kl_sparse_softmax, kl_sparse_softmax_plan>(session, call, &input, &y.tensor(), nullptr, nullptr);
    session.synchronize();
    return status;
  });
}

struct AttentionCase {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t value_depth;
  int32_t vector_length;
  int32_t dtype;
  double allowed;  // In the Frobenius norm.
  Shape batch = {};
  bool is_masked = false;
  int32_t bits = 0;
  int32_t probability_bits = 0;
  Place place = {.exact = true};
};

Numbers exact_attention(const Entries& entries, const AttentionCase& each, const std::array<Numbers, 3>& inputs,
                        const Numbers& mask) {
  const int64_t heads = element_count(each.batch);
  const double scale = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(each.depth, 1)));
  Numbers scores = exact_sddmm(entries, {heads, each.depth, inputs[0], inputs[1], {}, {}, scale}).values;
  for (size_t i = 0; i < scores.size(); ++i) scores[i] = mask[i] != 0 ? scores[i] : -HUGE_VAL;
  const int64_t count = entries.count() * entries.vector_length;
  for (int64_t head = 0; head < heads; ++head)
    std::ranges::copy(exact_softmax(entries, std::span(scores).subspan(head * count, count)),
                      scores.begin() + head * count);
  return exact_spmm(entries, {heads, each.value_depth, scores, inputs[2]}).values;
}

void attention_case(Suite& suite, const Session& session, const AttentionCase& each) {
  const Place place = suite.place(each.place);
  Random random(each.rows);
  const Entries entries = uneven_entries(random, each.rows, each.columns, each.vector_length, 0.25);
  const Shape of_values = batched(each.batch, {entries.count(), each.vector_length});
  const Numbers mask =
      each.is_masked ? random_mask(random, entries, element_count(each.batch)) : Numbers(element_count(of_values), 1);
  const Shape shapes[] = {batched(each.batch, {each.rows, each.depth}), batched(each.batch, {each.columns, each.depth}),
                          batched(each.batch, {each.columns, each.value_depth})};
  std::array<Numbers, 3> inputs;
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = numbers_of(random.normals(each.dtype, shapes[i]));
  const Numbers wanted = exact_attention(entries, each, inputs, mask);

  const GuardedEntries pattern(session, place, entries);
  const GuardedNumbers placed[] = {{session, place, each.dtype, shapes[0], inputs[0]},
                                   {session, place, each.dtype, shapes[1], inputs[1]},
                                   {session, place, each.dtype, shapes[2], inputs[2]},
                                   {session, aligned(place), each.is_masked ? KL_U8 : 0, of_values, mask}};
  const GuardedNumbers y(session, place, each.dtype, batched(each.batch, {each.rows, each.value_depth}));
  const kl_sparse sparse_mask = pattern.with(placed[3].tensor());
  const kl_sparse_attention_options options{sizeof(options), 0, 0, each.bits, each.probability_bits};
  const std::string name = formatted("attention of {}x{} in {}, with depths of {} and {} and {} bits", each.rows,
                                     each.columns, dtype_name(each.dtype), each.depth, each.value_depth, each.bits);
  suite.run_on_each(session.kernels("sparse_attention"), name, [&](const std::string& kernel) {
    const kl_call call = session.call(kernel);
    kl::check(queue<kl_sparse_attention, kl_sparse_attention_plan>(session, call, &placed[0].tensor(),
                                                                   &placed[1].tensor(), &placed[2].tensor(),
                                                                   &sparse_mask, &y.tensor(), &options));
    session.synchronize();
    const Numbers got = y.take();
    for (size_t i = 0; i < got.size(); ++i)
      expect(wanted[i] != 0 || got[i] == 0, "value {} is {}, where nothing takes part", i, got[i]);
    const double error = relative_error(got, wanted);
    expect(error <= each.allowed, "the relative error is {:.3g}; expected at most {}", error, each.allowed);
  });
}

}  // namespace

void sparse_attention_cases(Suite& suite, const Session& session) {
  const Place place = suite.place({.exact = true});
  const SoftmaxCase softmaxes[] = {{8, KL_F32, KL_U8, true, true},         {8, KL_I32, KL_U16, true, false, 900},
                                   {4, KL_F16, KL_F16, false, true},       {2, KL_BF16, KL_BF16, true, true},
                                   {1, KL_F32, KL_F32, false, false, 900}, {1, KL_F16, KL_U8, true, true},
                                   {4, KL_BF16, KL_F32, false, false},     {8, KL_F32, KL_BF16, true, false, 0}};
  for (const SoftmaxCase& each : softmaxes) {
    suite.run_on_each(session.kernels("sparse_softmax"),
                      formatted("softmax of {} to {} in vectors of {}", dtype_name(each.x_dtype),
                                dtype_name(each.y_dtype), each.vector_length),
                      [&](const std::string& kernel) { softmax_case(session, place, each, kernel); });
  }
  for (const int32_t y_dtype : {KL_F32, KL_U8})
    suite.run("softmax of values that are not finite, to " + dtype_name(y_dtype),
              [&] { not_finite_case(session, place, y_dtype); });
  suite.run("softmax with faulty entries", [&] { faulty_entries_case(session, place, false); });
  suite.run("attention with faulty entries", [&] { faulty_entries_case(session, place, true); });

  const AttentionCase attentions[] = {
      {64, 300, 64, 64, 8, KL_F16, 1e-3, {2, 3}},
      {45, 200, 128, 128, 8, KL_BF16, 6e-3, {2}, true},
      {30, 200, 32, 64, 4, KL_F16, 1e-3, {}, true},
      {30, 90, 80, 40, 2, KL_BF16, 6e-3, {3}},
      {19, 90, 48, 8, 1, KL_BF16, 6e-3},
      {13, 70, 21, 9, 1, KL_F16, 1e-3, {2}, true, 0, 0, {.misaligned = true, .exact = true}},
      {21, 70, 24, 17, 2, KL_F32, 1e-5, {2}, true},
      {64, 200, 64, 64, 8, KL_F16, 0.02, {3}, true, 8},
      {37, 150, 112, 80, 4, KL_BF16, 0.02, {2}, false, 8},
      {29, 120, 40, 24, 4, KL_F32, 0.025, {2}, false, 8, 8},
      {16, 0, 32, 32, 8, KL_F16, 0, {2}},
      {16, 40, 0, 32, 8, KL_F16, 1e-3, {2}}};
  for (const AttentionCase& each : attentions) attention_case(suite, session, each);
}

}  // namespace kernlet::check
