#include "plugins/addons/llm/check/cases.hpp"

namespace kernlet::llm {
namespace {

enum class Mask : u8 { kNone, kCausal, kWindow, kSequences, kBiases };

struct Attention {
  const char* name;
  i64 tokens;
  i64 keys;
  i64 width;
  i64 value_width = width;
  i64 heads = 4;
  i64 kv_heads = 2;
  i64 batches = 1;
  Storage k = {.dtype = KL_F16, .order = kHeadsInsideTokens};
  Storage v = k;
  Mask mask = Mask::kCausal;
  i64 unused_keys = 0;  // At the end, as in a padded cache.
  bool has_sinks = false;
  float max_bias = 0;
  double softcap = 0;
  double query_size = 1;
  double cache_size = 1;
  int32_t y_dtype = KL_F32;
};

Sample mask_of(const Attention& shape) {
  if (shape.mask == Mask::kNone) return {};
  const Index size = {shape.batches, shape.mask == Mask::kBiases ? shape.heads : 1, shape.tokens, shape.keys};
  return {size, {KL_F16}, [&](const Index& at) -> double {
            const i64 distance = shape.keys - shape.unused_keys - 5 * at[0] - shape.tokens + at[2] - at[3];
            if (shape.mask == Mask::kBiases) return uniform(1, -3, 0)(at) < -2.5 ? -HUGE_VAL : uniform(2, -4, 4)(at);
            // Each token has its own part of the cache, and the last has none.
            if (shape.mask == Mask::kSequences) return at[3] / 150 == at[2] && at[2] + 1 < shape.tokens ? 0 : -HUGE_VAL;
            if (distance < 0 || (shape.mask == Mask::kWindow && distance >= 100)) return -HUGE_VAL;
            return shape.max_bias != 0 ? -static_cast<double>(distance) : 0;
          }};
}

void attention_case(const RunCase& run, const Attention& shape) {
  const Sample q({shape.batches, shape.heads, shape.tokens, shape.width}, {.order = kHeadsInsideTokens},
                 uniform(3, -shape.query_size, shape.query_size));
  const Sample k({shape.batches, shape.kv_heads, shape.keys, shape.width}, shape.k, activations(4, shape.cache_size));
  const Sample v({shape.batches, shape.kv_heads, shape.keys, shape.value_width}, shape.v,
                 uniform(5, -shape.cache_size, 2 * shape.cache_size));
  const Sample mask = mask_of(shape);
  const Sample sinks = shape.has_sinks ? Sample({1, shape.heads, 1, 1}, {}, uniform(6, -2, 8)) : Sample();
  const Sample y({shape.batches, shape.heads, shape.tokens, shape.value_width},
                 {.dtype = shape.y_dtype, .order = kHeadsInsideTokens});
  const double scale = 1 / std::sqrt(shape.width) / shape.query_size / shape.cache_size;
  const kl_llm_attention_options options{sizeof(options),
                                         0,
                                         shape.k.format,
                                         shape.v.format,
                                         shape.query_size * shape.cache_size != 1 ? static_cast<float>(scale) : 0,
                                         shape.max_bias,
                                         shape.softcap};

  std::vector<double> wanted;
  for_each_index({shape.batches, shape.heads, shape.tokens, 1}, [&](const Index& at) {
    const i64 kv_head = at[1] / (shape.heads / shape.kv_heads);
    std::vector<double> row(shape.value_width);
    double sum = std::exp(sinks.at(at, -HUGE_VAL));
    for (i64 key = 0; key < shape.keys; ++key) {
      const double bias = mask.at({at[0], at[1], at[2], key}) * alibi_slope(shape.max_bias, at[1], shape.heads);
      if (std::isinf(bias)) continue;
      double score = 0;
      for (i64 i = 0; i < shape.width; ++i)
        score += scale * q.at({at[0], at[1], at[2], i}) * k.at({at[0], kv_head, key, i});
      const double weight =
          std::exp((shape.softcap != 0 ? shape.softcap * std::tanh(score / shape.softcap) : score) + bias);
      sum += weight;
      for (i64 i = 0; i < shape.value_width; ++i) row[i] += weight * v.at({at[0], kv_head, key, i});
    }
    for (const double value : row) wanted.push_back(sum == 0 ? 0 : value / sum);
  });
  // Rounding q moves a score by its own size times the type's precision, and scores reach about 8.
  const double tolerance =
      tolerance_for(shape.y_dtype, 4 * tolerance_for(shape.k.dtype == KL_BF16 ? KL_BF16 : KL_F16, 0));
  run({std::string(shape.name) + ", heads of " + std::to_string(shape.width),
       "attention",
       {&q, &k, &v, &mask, &sinks, &y},
       &options,
       {{KL_LLM_ATTENTION_Y, wanted}},
       tolerance});
}

Storage cache_of(int32_t dtype, int32_t format = 0) {
  return {.dtype = dtype, .format = format, .order = kHeadsInsideTokens};
}

}  // namespace

void attention_cases(const RunCase& run) {
  for (const i64 width : {64, 128, 256}) {
    attention_case(
        run,
        {.name = "decoding", .tokens = 1, .keys = 256, .width = width, .heads = 8, .batches = 2, .unused_keys = 170});
    attention_case(run, {.name = "a long cache",
                         .tokens = 2,
                         .keys = 2304,
                         .width = width,
                         .heads = 7,
                         .kv_heads = 1,
                         .unused_keys = 200,
                         .has_sinks = true});
    attention_case(
        run, {.name = "a prompt", .tokens = 71, .keys = 256, .width = width, .unused_keys = 60, .y_dtype = KL_BF16});
    attention_case(
        run,
        {.name = "bf16", .tokens = 37, .keys = 200, .width = width, .k = cache_of(KL_BF16), .mask = Mask::kWindow});
    attention_case(run, {.name = "q8_0 and q4_0",
                         .tokens = 19,
                         .keys = 296,
                         .width = width,
                         .k = cache_of(0, KL_FORMAT_Q8_0),
                         .v = cache_of(0, KL_FORMAT_Q4_0)});
  }
  attention_case(run, {.name = "no groups", .tokens = 133, .keys = 136, .width = 96, .heads = 2});
  attention_case(run, {.name = "groups of three",
                       .tokens = 50,
                       .keys = 640,
                       .width = 80,
                       .heads = 3,
                       .kv_heads = 1,
                       .mask = Mask::kWindow,
                       .has_sinks = true});
  attention_case(run, {.name = "a shared cache", .tokens = 5, .keys = 768, .width = 64, .mask = Mask::kSequences});
  attention_case(
      run, {.name = "biases for each head", .tokens = 9, .keys = 72, .width = 64, .batches = 3, .mask = Mask::kBiases});
  attention_case(run,
                 {.name = "no mask", .tokens = 300, .keys = 77, .width = 40, .value_width = 24, .mask = Mask::kNone});
  attention_case(run, {.name = "no mask", .tokens = 2, .keys = 78, .width = 128, .mask = Mask::kNone});
  attention_case(run, {.name = "one key", .tokens = 3, .keys = 1, .width = 64, .mask = Mask::kNone, .has_sinks = true});
  attention_case(run, {.name = "no keys", .tokens = 3, .keys = 0, .width = 64, .mask = Mask::kNone});
  attention_case(run, {.name = "ALiBi, with a mask that is not aligned",
                       .tokens = 11,
                       .keys = 130,
                       .width = 64,
                       .heads = 6,
                       .kv_heads = 3,
                       .max_bias = 8});
  attention_case(run, {.name = "a softcap", .tokens = 11, .keys = 128, .width = 192, .value_width = 128, .softcap = 3});
  attention_case(run, {.name = "queries past f16's range", .tokens = 6, .keys = 64, .width = 128, .query_size = 1e6});
  attention_case(run, {.name = "queries below f16's range", .tokens = 6, .keys = 64, .width = 128, .query_size = 1e-9});
  for (const double size : {1e-12, 1e12}) {
    attention_case(run, {.name = "a cache outside f16's range",
                         .tokens = 6,
                         .keys = 400,
                         .width = 128,
                         .k = cache_of(KL_BF16),
                         .cache_size = size});
  }
  attention_case(run, {.name = "f16 and q8_0", .tokens = 2, .keys = 96, .width = 96, .v = cache_of(0, KL_FORMAT_Q8_0)});
  attention_case(run, {.name = "q5_1 and iq4_nl",
                       .tokens = 3,
                       .keys = 140,
                       .width = 64,
                       .k = cache_of(0, KL_FORMAT_Q5_1),
                       .v = cache_of(0, KL_FORMAT_IQ4_NL)});
  attention_case(run, {.name = "f32, transposed", .tokens = 5, .keys = 33, .width = 7, .k = {.order = kTransposed}});
  attention_case(
      run,
      {.name = "DeepSeek's", .tokens = 2, .keys = 200, .width = 576, .value_width = 512, .heads = 5, .kv_heads = 1});
}

}  // namespace kernlet::llm
