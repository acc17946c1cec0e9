#include "core/cli/layers.hpp"

namespace kernlet::cli {
namespace {

using Rule = std::pair<const char*, const char*>;

constexpr const char* kEmbedding = "an embedding";
constexpr const char* kHead = "the head";
constexpr const char* kEmbeddingOrHead = "an embedding or the head";
constexpr const char* kRouter = "a router of experts";
constexpr std::string_view kWeight = ".weight";

constexpr Rule kRules[] = {{"*embed*", kEmbedding},
                           {"*embd*", kEmbedding},
                           {"*emb.weight", kEmbedding},
                           {"*wte.weight", kEmbedding},
                           {"*wpe.weight", kEmbedding},
                           {"*shared.weight", kEmbedding},
                           {"token_types.weight", kEmbedding},
                           {"*codebook*", kEmbedding},
                           {"*lm_head*", kHead},
                           {"output.weight", kHead},
                           {"score.weight", kHead},
                           {"classifier.*", kHead},
                           {"cls.*", kHead},
                           {"qa_outputs.weight", kHead},
                           {"proj_out.weight", kHead},
                           {"*norm*", "a norm"},
                           {"*bias", "a bias"},
                           {"*_bias.weight", "a bias"},
                           {"*.gate.weight", kRouter},
                           {"*.router.*", kRouter},
                           {"*_expert_gate.weight", kRouter},
                           {"*ffn_gate_inp*", kRouter}};

constexpr Rule kTransformersRules[] = {{"*DenseReluDense.wo.weight", "a layer that transformers holds in f32"}};

constexpr const char* kSmall = "a small matrix that llama.cpp keeps in floats";
constexpr const char* kPositions = "a table of positions";
// A rule without a reason is an exception to a later one.
constexpr Rule kGgufRules[] = {{"*shortconv.*_proj.weight", ""},
                               {"*conv*", "a convolution"},
                               {"*time_mix_key.weight", ""},
                               {"*time_mix_value.weight", ""},
                               {"*time_mix_receptance.weight", ""},
                               {"*time_mix_gate.weight", ""},
                               {"*time_mix_output.weight", ""},
                               {"*time_mix_*", "a mixing table"},
                               {"*attn_rel_b.*", "a bias"},
                               {"*altup*", kSmall},
                               {"*laurel*", kSmall},
                               {"per_layer_model_proj.*", kSmall},
                               {"*indexer.k_proj.weight", kSmall},
                               {"*indexer.q_proj.weight", kSmall},
                               {"*.hc_*", kSmall},
                               {"*engram_gate.weight", kSmall},
                               {"*_norm.weight", "a norm"},
                               {"*ffn_gate_inp.weight", kRouter},
                               {"*position_embd*", kPositions},
                               {"*pos_embd*", kPositions},
                               {"*.rel_pos*", kPositions},
                               {"token_types.weight", kSmall},
                               {"*.patch_embd*", kSmall},
                               {"*.patch_merger*", kSmall},
                               {"*sam.ne*", kSmall},
                               {"*codebook*", kSmall},
                               {"*code_embd*", kSmall}};

// These are made of GPT-2's Conv1D, which holds [inputs, outputs].
constexpr const char* kConv1dModels[] = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"};
constexpr const char* kConv1dLayers[] = {"*.c_attn.weight", "*.q_attn.weight", "*.c_proj.weight", "*.c_fc.weight"};

constexpr const char* kStacks[] = {"*.experts.gate_up_proj", "*.experts.up_proj", "*.experts.down_proj"};
// These hold a stack as [experts, inputs, outputs].
constexpr const char* kTransposedStackModels[] = {"aria_text", "ergo", "gpt_oss", "openai_privacy_filter"};

bool is_one_of(const files::Checkpoint& input, std::span<const char* const> types) {
  return std::ranges::any_of(types, [&](const char* type) { return input.config.types.contains(type); });
}

bool is_named_as_stack(const std::string& name) {
  return std::ranges::any_of(kStacks, [&](const char* pattern) { return matches(pattern, name); });
}

// Qwen3-VL's files have floats either way round, so the shapes decide where there is a gate.
bool is_stack_transposed(const files::Checkpoint& input, const files::Entry& entry) {
  const std::string experts = experts_of(entry.name);
  const auto first = input.entries.find(experts + "gate_up_proj");
  const auto down = input.entries.find(experts + "down_proj");
  const auto is_there = [&](auto found) { return found != input.entries.end() && found->second.shape.size() == 3; };
  if (entry.is_quantized() || !is_there(first) || !is_there(down)) return is_one_of(input, kTransposedStackModels);
  return first->second.shape[1] == down->second.shape[2] && first->second.shape[2] == 2 * down->second.shape[1];
}

std::string first_match(std::span<const Rule> rules, const std::string& name) {
  const auto found = std::ranges::find_if(rules, [&](const Rule& rule) { return matches(rule.first, name); });
  return found != rules.end() ? found->second : "";
}

}  // namespace

std::string module_of(const std::string& name) {
  return name.ends_with(kWeight) ? name.substr(0, name.size() - kWeight.size()) : "";
}

std::string experts_of(const std::string& name) {
  constexpr std::string_view kExperts = ".experts.";
  const bool is_expert = matches("*.experts.[0-9]*", name) || is_named_as_stack(name);
  return is_expert ? name.substr(0, name.find(kExperts) + kExperts.size()) : "";
}

std::string stack_of(const files::Entry& entry) {
  const std::string name = entry.name.ends_with(kWeight) ? module_of(entry.name) : entry.name;
  return entry.shape.size() == 3 && is_named_as_stack(name) ? name : "";
}

Layers::Layers(const files::Checkpoint& input, Container container)
    : input_(input), container_(container), architecture_(input.config) {}

std::string Layers::reason_in_gguf(const files::Entry& entry) const {
  if (!entry.name.ends_with("weight")) return "not a layer's weights";
  return first_match(kGgufRules, entry.name);
}

std::string Layers::reason_in_folder(const files::Entry& entry) const {
  const std::string& name = entry.name;
  if (module_of(name).empty()) return "not a linear layer's weights";
  if (entry.shape[0] == input_.config.vocabulary && !matches("*.[0-9]*", name)) return kEmbeddingOrHead;
  constexpr std::string_view kOut = "out_proj.weight";
  if (name.ends_with(kOut) && input_.entries.contains(name.substr(0, name.size() - kOut.size()) + "in_proj_weight")) {
    return "part of PyTorch's own attention, which transformers does not quantize";
  }
  if (std::string reason = first_match(kTransformersRules, name); !reason.empty()) return reason;
  return architecture_.needs_floats(module_of(name)) ? "a module that transformers loads only unquantized" : "";
}

std::string Layers::reason_not_a_layer(const files::Entry& entry) const {
  if (container_ == Container::kGguf) {
    const bool has_rows = !entry.shape.empty() && element_count(entry.shape) > entry.shape.back();
    return has_rows ? reason_in_gguf(entry) : "not a matrix";
  }
  const bool is_gguf = input_.file.kind == "gguf";
  const bool holds_experts = entry.shape.size() == 3 && matches(is_gguf ? "*_exps*" : "*expert*", entry.name);
  if (entry.shape.size() != 2 && !holds_experts) return "not a matrix";
  if (holds_experts && container_ == Container::kFolder) {
    const auto has = [&](const char* stack) { return input_.entries.contains(experts_of(entry.name) + stack); };
    const bool is_pair = has("down_proj") && has("gate_up_proj") != has("up_proj") && !has("gate_proj");
    const bool is_loaded = stack_of(entry) == entry.name && is_pair && !input_.config.types.contains("llama4_text");
    return is_loaded ? "" : "experts in a layout that kernlet cannot load quantized";
  }
  if (std::string reason = first_match(kRules, entry.name); !reason.empty()) return reason;
  if (is_gguf) return reason_in_gguf(entry);
  return container_ == Container::kFolder ? reason_in_folder(entry) : "";
}

bool is_usually_kept(const std::string& reason) {
  return reason == kEmbedding || reason == kHead || reason == kEmbeddingOrHead;
}

bool is_stored_transposed(const files::Checkpoint& input, const files::Entry& entry, Container container) {
  if (container != Container::kFolder) return false;
  if (entry.convention == "mxfp4") return input.config.model_type == "gpt_oss" && entry.shape.size() == 3;
  // Other makers' stacks of codes are laid out as the model's own.
  if (!stack_of(entry).empty())
    return (!entry.is_quantized() || entry.name.ends_with(kWeight)) && is_stack_transposed(input, entry);
  return entry.shape.size() == 2 && is_one_of(input, kConv1dModels) &&
         std::ranges::any_of(kConv1dLayers, [&](const char* pattern) { return matches(pattern, entry.name); });
}

}  // namespace kernlet::cli
