#include "core/cli/mixes.hpp"

#include "core/cli/roles.hpp"
#include "core/files/gguf.hpp"

namespace kernlet::cli {
namespace {

struct NamedMix {
  std::string_view name;
  const char* main_format;
  int file_type;
};

constexpr NamedMix kNamedMixes[] = {{"q2_k_s", "q2_k", 21}, {"q3_k_s", "q3_k", 11}, {"q3_k_m", "q3_k", 12},
                                    {"q3_k_l", "q3_k", 13}, {"q4_k_s", "q4_k", 14}, {"q4_k_m", "q4_k", 15},
                                    {"q5_k_s", "q5_k", 16}, {"q5_k_m", "q5_k", 17}, {"iq3_xs", "iq3_s", 22},
                                    {"iq3_m", "iq3_s", 27}};
// These give every layer their own type.
constexpr std::string_view kUniform[] = {"q3_k", "q4_k", "q5_k"};

using Facts = Mix::Facts;
using Condition = bool (*)(const Facts&);

bool always(const Facts& /*tensor*/) { return true; }
bool shares_heads(const Facts& f) { return f.shares_heads; }
bool has_eight_experts(const Facts& f) { return f.has_eight_experts; }
bool is_falcon(const Facts& f) { return f.is_falcon; }
bool lacks_importance(const Facts& f) { return !f.has_importance; }
bool in_first_eighth(const Facts& f) { return f.place < f.places / 8; }
bool in_first_sixteenth(const Facts& f) { return f.place < f.places / 16; }
bool in_middle(const Facts& f) { return !in_first_eighth(f) && f.place < 7 * f.places / 8; }
// The first and the last eighth, and every third between them.
bool is_favoured(const Facts& f) { return !in_middle(f) || (f.place - f.places / 8) % 3 == 2; }
template <int kCount>
bool among_first(const Facts& f) {
  return f.place < kCount;
}
template <Condition kFirst, Condition kSecond>
bool both(const Facts& f) {
  return kFirst(f) && kSecond(f);
}

// The first rule that holds decides. One without mixes is for all, and one without a format keeps the main one.
struct MixRule {
  Role role;
  std::string_view mixes;
  Condition holds;
  std::string_view format;
};

constexpr MixRule kMixRules[] = {
    {Role::kHead, "q8_0", always, ""},
    {Role::kHead, "", is_falcon, "q8_0"},
    {Role::kHead, "iq3_xxs", always, "q5_k"},
    {Role::kHead, "", always, "q6_k"},
    {Role::kEmbedding, "iq3_xxs", always, "iq3_s"},

    {Role::kValue, "", has_eight_experts, "q8_0"},
    {Role::kValue, "q2_k q2_k_s iq3_xxs iq3_xs iq3_s", shares_heads, "q4_k"},
    {Role::kValue, "q2_k", always, "q3_k"},
    {Role::kValue, "iq3_xxs", lacks_importance, "iq3_s"},
    {Role::kValue, "q3_k_m", among_first<2>, "q5_k"},
    {Role::kValue, "q3_k_m iq3_m", always, "q4_k"},
    {Role::kValue, "q3_k_l", always, "q5_k"},
    {Role::kValue, "iq4_nl iq4_xs", shares_heads, "q5_k"},
    {Role::kValue, "q4_k_m q5_k_m", is_favoured, "q6_k"},
    {Role::kValue, "q4_k_s", among_first<4>, "q5_k"},

    // llama-quantize gives IQ3_XXS's keys and queries IQ2_S, which kernlet cannot encode.
    {Role::kKey, "", has_eight_experts, "q8_0"},
    {Role::kKey, "iq3_xs", always, "iq3_xxs"},
    {Role::kKey, "iq3_xxs", always, "q2_k"},
    {Role::kQuery, "iq3_xs", always, "iq3_xxs"},
    {Role::kQuery, "iq3_xxs", always, "q2_k"},

    {Role::kAttentionOutput, "q3_k_l", is_falcon, "q4_k"},
    {Role::kAttentionOutput, "", is_falcon, ""},
    {Role::kAttentionOutput, "q2_k q3_k_s q3_k_m q4_k_s q4_k_m iq3_xxs iq3_xs iq3_s iq3_m iq4_nl iq4_xs",
     has_eight_experts, "q5_k"},
    {Role::kAttentionOutput, "", has_eight_experts, ""},
    {Role::kAttentionOutput, "q2_k", always, "q3_k"},
    {Role::kAttentionOutput, "iq3_xxs", always, "iq3_s"},
    {Role::kAttentionOutput, "q3_k_m iq3_m", always, "q4_k"},
    {Role::kAttentionOutput, "q3_k_l", always, "q5_k"},

    {Role::kGate, "iq3_xs", in_middle, "iq3_xxs"},
    {Role::kUp, "iq3_xs", in_middle, "iq3_xxs"},

    {Role::kDown, "q3_k_m", in_first_sixteenth, "q5_k"},
    {Role::kDown, "q4_k_m", both<is_falcon, in_first_sixteenth>, "q6_k"},
    {Role::kDown, "q4_k_m", both<is_falcon, is_favoured>, "q5_k"},
    {Role::kDown, "q3_k_m", both<is_falcon, is_favoured>, "q4_k"},
    {Role::kDown, "q3_k_l", is_falcon, "q4_k"},
    {Role::kDown, "q3_k_m q4_k_s q4_k_m", is_falcon, ""},
    {Role::kDown, "q2_k", always, "q3_k"},
    {Role::kDown, "q2_k_s iq3_m", in_first_eighth, "q4_k"},
    {Role::kDown, "iq3_m", both<has_eight_experts, is_favoured>, "q4_k"},
    {Role::kDown, "iq3_xxs", both<lacks_importance, in_first_eighth>, "q4_k"},
    {Role::kDown, "iq3_xxs", lacks_importance, "q3_k"},
    {Role::kDown, "q3_k_m", always, "q4_k"},
    {Role::kDown, "q3_k_l", always, "q5_k"},
    {Role::kDown, "q4_k_m q5_k_m", is_favoured, "q6_k"},
    {Role::kDown, "q4_k_s", in_first_eighth, "q5_k"},
    {Role::kDown, "iq4_nl iq4_xs", both<lacks_importance, in_first_eighth>, "q5_k"},
    {Role::kDown, "q4_0 q5_0", lacks_importance, ""},
    {Role::kDown, "q4_0", in_first_eighth, "q4_1"},
    {Role::kDown, "q5_0", in_first_eighth, "q5_1"},
};

std::string setting_of(const files::TensorFile& file, const std::string& key) {
  const auto found = std::ranges::find(file.gguf_metadata, key, &files::GgufValue::key);
  return found != file.gguf_metadata.end() ? files::gguf_json(*found) : "";
}

Facts facts_of(const files::TensorFile& file) {
  const std::string quoted = setting_of(file, "general.architecture");
  const std::string architecture = quoted.size() > 2 ? quoted.substr(1, quoted.size() - 2) : "";
  // Of a setting for each layer, the first.
  const auto number = [&](const char* key) {
    const std::string text = setting_of(file, formatted("{}.{}", architecture, key));
    return parse_number<int64_t>(text.substr(0, text.find_first_of(",]")).substr(text.starts_with('[') ? 1 : 0));
  };
  const int64_t heads = number("attention.head_count").value_or(0);
  const int64_t value_heads = number("attention.head_count_kv").value_or(heads);
  const int64_t layers = std::clamp<int64_t>(number("block_count").value_or(1), 1, INT32_MAX);
  const bool has_size_of_70b = architecture == "qwen2" || architecture == "deci" || architecture == "olmo" ||
                               (architecture == "llama" && heads != value_heads);
  return {.places = layers,
          .shares_heads = value_heads > 0 && heads / value_heads >= 4,
          .has_eight_experts = number("expert_count") == 8,
          .is_70b = (layers == 80 && has_size_of_70b) || (layers == 68 && architecture == "jais2"),
          .is_falcon = architecture == "falcon"};
}

}  // namespace

std::vector<std::string> names_of_mixes() {
  std::vector<std::string> names;
  for (const NamedMix& mix : kNamedMixes) names.emplace_back(mix.name);
  return names;
}

Mix::Mix(const files::Checkpoint& model, const std::string& name, bool has_importance)
    : name_(name), is_head_tied_(!model.entries.contains("output.weight")), model_(facts_of(model.file)) {
  const auto* named = std::ranges::find(kNamedMixes, name, &NamedMix::name);
  const bool is_named = named != std::end(kNamedMixes);
  main_format_ = is_named ? named->main_format : name;
  file_type_ = is_named ? named->file_type : files::gguf_type_of_format(name)->file_type;
  model_.has_importance = has_importance;
  for (const auto& [tensor, entry] : model.entries) {
    if (role_of(tensor) == Role::kValue) values_.emplace_back(layer_number_of(tensor), tensor);
  }
  std::ranges::sort(values_);
}

std::string Mix::format_of(const std::string& tensor) const {
  Role role = role_of(tensor);
  if (role == Role::kEmbedding && is_head_tied_) role = Role::kHead;
  if (role != Role::kHead && std::ranges::count(kUniform, name_) > 0) return main_format_;
  Facts facts = model_;
  facts.place = layer_number_of(tensor);
  if (role == Role::kValue) {
    facts.place = std::ranges::lower_bound(values_, std::pair(facts.place, tensor)) - values_.begin();
    facts.places = std::ssize(values_);
  }
  const auto* rule = std::ranges::find_if(kMixRules, [&](const MixRule& each) {
    return each.role == role && (each.mixes.empty() || std::ranges::count(split(each.mixes, ' '), name_) > 0) &&
           each.holds(facts);
  });
  const std::string format =
      rule == std::end(kMixRules) || rule->format.empty() ? main_format_ : std::string(rule->format);
  return role == Role::kValue && facts.is_70b && (format == "q3_k" || format == "q4_k") ? "q5_k" : format;
}

}  // namespace kernlet::cli
