// What the llm add-on refuses. Its results are checked by its own cases, in selftest.
#include <kernlet/llm.h>

#include <map>

#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

struct Given {
  Shape shape;
  int32_t dtype = KL_F32;
};

template <class Options, class Field>
Options with(Field Options::* field, std::type_identity_t<Field> value, Options options = {}) {
  options.*field = value;
  return options;
}

// Runs an operation on zeros. The operands that are left out are absent.
template <class Options>
std::string outcome_of(const char* operation, int count, const std::map<int, Given>& given, Options options) {
  const kl::Context context = create_context({.device = "cpu", .plugin_path = KERNLET_PLUGIN_FOLDER});
  std::vector<std::vector<int64_t>> memory(count, std::vector<int64_t>(1 << 12));
  std::vector<kl_tensor> operands(count);
  for (const auto& [index, each] : given) operands[index] = host_tensor(memory[index].data(), each.dtype, each.shape);
  options.size = sizeof(options);
  return outcome(kl_run(context.get(), operation, count, operands.data(), &options, nullptr));
}

}  // namespace

TEST_CASE("attention names the operand or the option that does not fit") {
  using Options = kl_llm_attention_options;
  const auto attend = [](std::map<int, Given> changed, const Options& options = {}) {
    changed.insert({{KL_LLM_ATTENTION_Q, {{4, 3, 32}}},
                    {KL_LLM_ATTENTION_K, {{2, 5, 32}}},
                    {KL_LLM_ATTENTION_V, {{2, 5, 32}}},
                    {KL_LLM_ATTENTION_Y, {{4, 3, 32}}}});
    return outcome_of(KL_LLM_ATTENTION, KL_LLM_ATTENTION_OPERANDS, changed, options);
  };
  CHECK(attend({}) == "ok");
  CHECK_THAT(attend({{KL_LLM_ATTENTION_K, {{3, 5, 32}}}}), has("k has shape [1, 3, 5, 32]; expected a divisor of 4"));
  CHECK_THAT(attend({{KL_LLM_ATTENTION_V, {{2, 6, 32}}}}), has("expected 5 on axis 2, the number of keys"));
  CHECK_THAT(attend({{KL_LLM_ATTENTION_MASK, {{3, 4}, KL_F16}}}), has("expected 5 on axis 3, the number of keys"));
  CHECK_THAT(attend({}, with(&Options::softcap, -1)), has("options.softcap is -1"));

  const Given encoded{{2, 5, 34}, KL_U8};
  CHECK(attend({{KL_LLM_ATTENTION_K, encoded}}, with(&Options::k_format, KL_FORMAT_Q8_0)) == "ok");
  CHECK_THAT(attend({{KL_LLM_ATTENTION_K, encoded}}), has("expected the format of the bytes in k"));
  CHECK_THAT(attend({{KL_LLM_ATTENTION_K, encoded}}, with(&Options::k_format, KL_FORMAT_Q4_0)),
             has("expected 18 on axis 3"));
  CHECK_THAT(attend({{KL_LLM_ATTENTION_K, encoded}}, with(&Options::k_format, KL_FORMAT_Q4_K)),
             has("a format of a KV cache"));
}

TEST_CASE("RoPE refuses columns outside a head, and half a cache") {
  using Options = kl_llm_rope_options;
  const auto turn = [](std::map<int, Given> changed, const Options& options = {}) {
    changed.insert(
        {{KL_LLM_ROPE_Q, {{3, 2, 8}}}, {KL_LLM_ROPE_POSITIONS, {{3, 1, 1}, KL_I32}}, {KL_LLM_ROPE_Y, {{3, 2, 8}}}});
    return outcome_of(KL_LLM_ROPE, KL_LLM_ROPE_OPERANDS, changed, options);
  };
  CHECK(turn({}) == "ok");
  CHECK_THAT(turn({}, with(&Options::width, 8, with(&Options::offset, 2))),
             has("options.width is 8; expected an even number of at most 6"));
  CHECK_THAT(turn({}, with(&Options::mode, KL_LLM_ROPE_SECTIONS)), has("expected an entry above 0"));
  CHECK_THAT(turn({{KL_LLM_ROPE_FACTORS, {{3}}}}), has("one for each of the 4 pairs"));
  CHECK_THAT(turn({{KL_LLM_ROPE_K, {{3, 1, 8}}}}), has("k and k_rows must be given together"));
}

TEST_CASE("a sort refuses more choices than scores, and more scores than it holds") {
  const auto choose = [](int64_t count, int64_t scores) {
    return outcome_of(KL_LLM_TOP_K, KL_LLM_TOP_K_OPERANDS,
                      {{KL_LLM_TOP_K_X, {{scores}}}, {KL_LLM_TOP_K_INDICES, {{count}, KL_I32}}},
                      kl_llm_top_k_options{});
  };
  CHECK(choose(2, KL_LLM_MOST_SCORES) == "ok");
  CHECK_THAT(choose(2, KL_LLM_MOST_SCORES + 1), has("expected at most 2048"));
  CHECK_THAT(choose(5, 4), has("expected at most 4 on axis 3, the scores to choose from"));
}

}  // namespace kernlet::test
