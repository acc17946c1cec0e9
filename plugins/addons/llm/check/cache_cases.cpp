// Gather, scatter and RoPE.
#include "plugins/addons/llm/check/cases.hpp"

namespace kernlet::llm {
namespace {

constexpr i64 kTableRows = 23;

// No two are the same, and the third is -1.
double row_of(const Index& at) { return at[2] == 2 ? -1 : static_cast<double>((7 * at[2] + at[1] + 3) % kTableRows); }

void table_cases(const RunCase& run, const Storage& storage, i64 width) {
  const std::string name = "type " + std::to_string(storage.format != 0 ? storage.format : storage.dtype) +
                           ", rows of " + std::to_string(width);
  const kl_llm_rows_options options{sizeof(options), 0, storage.format};
  const Index shape = {2, 3, 9, width};
  const Sample table({2, 3, kTableRows, width}, storage, activations(1));
  const Sample indices({1, 3, 9, 1}, {width % 2 == 0 ? KL_I64 : KL_I32}, row_of);
  const Sample x(shape, {.order = kHeadsInsideTokens}, activations(2));
  const auto gathered = [&](const Index& at) {
    const auto row = static_cast<i64>(indices.at(at));
    return row < 0 ? 0 : table.at({at[0], at[1], row, at[3]});
  };
  const Sample y(shape, {});
  run({name, "gather", {&y, &table, &indices, nullptr}, &options, {{KL_LLM_GATHER_Y, tabulate(shape, gathered)}}, 0});
  run({name + ", added in place without indices",
       "gather",
       {&x, &table, nullptr, &x},
       &options,
       {{KL_LLM_GATHER_Y, tabulate(shape, [&](const Index& at) { return table.at(at) + x.at(at); })}},
       1e-7});

  const Sample after(table.shape(), storage, [&](const Index& at) {
    for (i64 row = 0; row < shape[2]; ++row) {
      if (indices.at({at[0], at[1], row, 0}) == static_cast<double>(at[2])) return x.at({at[0], at[1], row, at[3]});
    }
    return activations(1)(at);
  });
  run({name, "scatter", {&x, &table, &indices}, &options, {{KL_LLM_SCATTER_TABLE, after.contents()}}, 0});
}

void bad_index_cases(const RunCase& run) {
  const Sample table({4, 1, kTableRows, 64}, {KL_F16});
  const Sample x({4, 1, 5, 64}, {});
  for (const double bad : {-2.0, 1.0 * kTableRows, 0x1p32}) {
    const Sample indices({4, 1, 5, 1}, {KL_I64},
                         [&](const Index& at) { return at[0] >= 2 && at[2] == 3 ? bad : row_of(at); });
    run({.name = "a bad index",
         .operation = "gather",
         .operands = {&x, &table, &indices, nullptr},
         .bad_index_at = 13});
    run({.name = "a bad index", .operation = "scatter", .operands = {&x, &table, &indices}, .bad_index_at = 13});
  }
}

struct Rope {
  kl_llm_rope_options options;
  Sample positions;
  Sample factors;

  // Which of a token's positions a pair follows, and the pair's number in the exponent.
  [[nodiscard]] std::pair<i64, i64> section_of(i64 pair) const {
    if (options.mode < KL_LLM_ROPE_SECTIONS) return {0, pair};
    const int32_t* sections = options.sections;
    i64 sector = pair % (sections[0] + sections[1] + sections[2] + sections[3]);
    if (options.mode == KL_LLM_ROPE_INTERLEAVED) return {sector < i64{3} * sections[sector % 3] ? sector % 3 : 3, pair};
    i64 section = 0;
    while (sector >= sections[section]) sector -= sections[section++];
    return {section, options.mode == KL_LLM_ROPE_VISION ? sector : pair};
  }

  [[nodiscard]] double turned(const Sample& x, const Sample& weight, const Index& at) const {
    const i64 head = x.shape()[3];
    double squares = 0;
    for (i64 i = 0; i < head && weight.exists(); ++i) squares += std::pow(x.at({at[0], at[1], at[2], i}), 2);
    const auto value = [&](i64 column) {
      const Index own = {at[0], at[1], at[2], column};
      return x.at(own) *
             (weight.exists() ? weight.at(own) / std::sqrt(squares / static_cast<double>(head) + options.epsilon) : 1);
    };
    const i64 width = options.width != 0 ? options.width : head - options.offset;
    const i64 column = at[3] - options.offset;
    if (column < 0 || column >= width) return value(at[3]);

    const i64 distance = options.mode == KL_LLM_ROPE_NEIGHBOURS ? 1 : width / 2;
    const i64 pair = options.mode == KL_LLM_ROPE_NEIGHBOURS ? column / 2 : column % distance;
    const auto [section, step] = section_of(pair);
    const double exponent =
        (options.mode == KL_LLM_ROPE_VISION ? -4.0 : -2.0) * static_cast<double>(step) / static_cast<double>(width);
    const double plain = positions.at({at[0], at[1], 0, section}) * std::pow(or_else(options.base, 10000), exponent) /
                         factors.at({0, 0, 0, pair}, 1);
    const double ramp =
        (static_cast<double>(pair) - options.yarn_low) / std::max(options.yarn_high - options.yarn_low, 1e-3F);
    const double angle = std::lerp(plain * or_else(options.position_scale, 1), plain,
                                   options.yarn_share * (1 - std::clamp(ramp, 0.0, 1.0)));
    const double sine = std::sin(options.flags != 0 ? -angle : angle);
    const double other = column / distance % 2 == 0 ? -value(at[3] + distance) : value(at[3] - distance);
    return (value(at[3]) * std::cos(angle) + other * sine) * or_else(options.magnitude, 1);
  }
};

// An angle of f32 is off by a few ulp of itself, and positions reach this.
constexpr double kLastPosition = 300;
constexpr double kRopeTolerance = 4 * 0x1p-24 * kLastPosition;

void rope_case(const RunCase& run, const char* name, i64 head, int32_t dtype, kl_llm_rope_options options,
               bool has_factors = false) {
  options.size = sizeof(options);
  const Rope rope{options,
                  Sample({1, 19, 1, options.mode >= KL_LLM_ROPE_SECTIONS ? 4 : 1},
                         {.dtype = KL_I32, .order = {3, 0, 1, 2}}, uniform(3, -9, kLastPosition)),
                  has_factors ? Sample({1, 1, 1, head / 2}, {}, uniform(4, 1, 8)) : Sample()};
  const Sample q({2, 19, 9, head}, {.dtype = dtype, .gap = dtype == KL_F32 ? 8 : 6}, activations(5));
  std::vector<const Sample*> operands = {&q, nullptr, &rope.positions, &rope.factors, &q};
  operands.resize(KL_LLM_ROPE_OPERANDS);
  run({name,
       "rope",
       operands,
       &options,
       {{KL_LLM_ROPE_Y, tabulate(q.shape(), [&](const Index& at) { return rope.turned(q, {}, at); })}},
       tolerance_for(dtype, kRopeTolerance)});
}

void mode_cases(const RunCase& run) {
  kl_llm_rope_options options{};
  rope_case(run, "defaults", 64, KL_F32, options);
  options.base = 5e5;
  rope_case(run, "Llama 3", 128, KL_F32, options, true);
  options.width = 20;
  options.offset = 6;
  options.flags = KL_LLM_ROPE_BACKWARDS;
  rope_case(run, "backwards, of some columns", 80, KL_F16, options);
  options.mode = KL_LLM_ROPE_HALVES;
  for (const int32_t dtype : {KL_BF16, KL_F32}) rope_case(run, "halves of some columns", 256, dtype, options);

  options = {};
  options.mode = KL_LLM_ROPE_HALVES;
  options.position_scale = 1 / 32.0;
  options.magnitude = 1.35F;
  options.yarn_share = 1;
  options.yarn_low = 8.1F;
  options.yarn_high = 17.4F;
  rope_case(run, "YaRN", 64, KL_F32, options);

  for (const int mode : {KL_LLM_ROPE_SECTIONS, KL_LLM_ROPE_INTERLEAVED, KL_LLM_ROPE_VISION}) {
    options = {};
    options.mode = mode;
    std::ranges::copy(std::array{11, 11, 8, 2}, options.sections);
    rope_case(run, "sections", 128, KL_F32, options);
  }
}

void caching_case(const RunCase& run, i64 head, int32_t cache_dtype, bool normalizes) {
  constexpr i64 kTokens = 7;
  kl_llm_rope_options options{};
  options.size = sizeof(options);
  options.mode = KL_LLM_ROPE_HALVES;
  options.epsilon = 1e-6F;
  const Rope rope{options, Sample({1, kTokens, 1, 1}, {KL_I32}, uniform(6, 0, kLastPosition)), {}};
  const Sample q({1, kTokens, 6, head}, {}, activations(7));
  const Sample k({1, kTokens, 2, head}, {.gap = 4}, activations(8));
  const Sample v({1, kTokens, 2, head / 2}, {}, activations(9));
  const Sample q_weight = normalizes ? Sample({1, 1, 1, head}, {}, uniform(10, 0.5, 2)) : Sample();
  const int32_t weight_dtype = cache_dtype == KL_F32 ? KL_F16 : KL_F32;
  const Sample k_weight = normalizes ? Sample({1, 1, 2, head}, {weight_dtype}, uniform(11, 0.5, 2)) : Sample();
  const Sample rows({1, kTokens, 1, 1}, {KL_I64}, [](const Index& at) { return row_of({0, 0, at[1], 0}); });
  const Sample y(q.shape(), {});
  const Sample k_cache({1, kTableRows, 2, head}, {cache_dtype});
  const Sample v_cache({1, kTableRows, 2, head / 2}, {cache_dtype});
  const auto stored = [&](const Sample& cache, const Formula& of_token) {
    return tabulate(cache.shape(), [&](const Index& at) {
      for (i64 token = 0; token < kTokens; ++token) {
        if (rows.at({0, token, 0, 0}) == static_cast<double>(at[1])) return of_token({0, token, at[2], at[3]});
      }
      return cache.at(at);
    });
  };
  Case one{"with a cache, heads of " + std::to_string(head),
           "rope",
           {&q, &q_weight, &rope.positions, nullptr, &y, &k, &k_weight, &rows, &k_cache, &v, &rows, &v_cache},
           &options,
           {{KL_LLM_ROPE_Y, tabulate(q.shape(), [&](const Index& at) { return rope.turned(q, q_weight, at); })},
            {KL_LLM_ROPE_K_CACHE, stored(k_cache, [&](const Index& at) { return rope.turned(k, k_weight, at); })},
            {KL_LLM_ROPE_V_CACHE, stored(v_cache, [&](const Index& at) { return v.at(at); })}},
           tolerance_for(cache_dtype, kRopeTolerance)};
  run(one);

  const Sample bad_rows(rows.shape(), {KL_I32}, [&](const Index& at) { return at[1] >= 4 ? kTableRows : rows.at(at); });
  one.name += ", and a bad row";
  one.operands[KL_LLM_ROPE_V_ROWS] = &bad_rows;
  one.bad_index_at = 4;
  run(one);
}

}  // namespace

void cache_cases(const RunCase& run) {
  for (const int32_t dtype : {KL_F32, KL_F16, KL_BF16}) {
    for (const i64 width : {1, 7, 64}) table_cases(run, {dtype}, width);
  }
  for (const int32_t format : {KL_FORMAT_Q8_0, KL_FORMAT_Q4_0, KL_FORMAT_Q4_1, KL_FORMAT_Q5_0, KL_FORMAT_Q5_1,
                               KL_FORMAT_IQ4_NL, KL_FORMAT_FP8_E4M3})
    table_cases(run, {.format = format, .gap = 2}, 96);
  bad_index_cases(run);
  mode_cases(run);
  caching_case(run, 64, KL_F16, false);
  caching_case(run, 256, KL_F16, true);
  caching_case(run, 128, KL_F32, true);
  caching_case(run, 256, KL_BF16, true);
  caching_case(run, 320, KL_F32, true);
}

}  // namespace kernlet::llm
