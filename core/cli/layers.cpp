#include "core/cli/layers.hpp"

#include <set>

namespace kernlet::cli {
namespace {

using Rule = std::pair<const char*, const char*>;

constexpr const char* kEmbedding = "an embedding";
constexpr const char* kHead = "the head";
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

constexpr Rule kTransformersRules[] = {
    {"*.experts.[0-9]*", "an expert, which transformers merges with the others and does not quantize"},
    {"*DenseReluDense.wo.weight", "a layer that transformers holds in f32"}};

constexpr Rule kGgufRules[] = {
    {"*conv*", "a convolution"}, {"*time_mix_*", "a mixing table"}, {"*attn_rel_b.*", "a bias"}};

// Heads that share the embedding's weights, and so are in no file.
constexpr const char* kTiedHeads[] = {"lm_head",
                                      "embed_out",
                                      "proj_out",
                                      "output_projection",
                                      "vocab_projector",
                                      "generator_lm_head",
                                      "cls.predictions.decoder",
                                      "predictions.decoder"};

// These are made of GPT-2's Conv1D, which holds [inputs, outputs].
constexpr std::string_view kConv1dModels[] = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"};
constexpr const char* kConv1dLayers[] = {"*.c_attn.weight", "*.q_attn.weight", "*.c_proj.weight", "*.c_fc.weight"};

std::string first_match(std::span<const Rule> rules, const std::string& name) {
  const auto found = std::ranges::find_if(rules, [&](const Rule& rule) { return matches(rule.first, name); });
  return found != rules.end() ? found->second : "";
}

std::string reason_in_gguf(const files::Checkpoint& input, const files::Entry& entry) {
  if (!entry.name.ends_with("weight")) return "not a layer's weights";
  const auto is_narrow = [](const auto& named) { return named.second.type == "F16" || named.second.type == "BF16"; };
  if (input.stored(entry).type == "F32" && std::ranges::any_of(input.file.tensors, is_narrow)) {
    return "left in f32 by the model's converter";
  }
  return first_match(kGgufRules, entry.name);
}

std::string reason_in_folder(const files::Checkpoint& input, const files::Entry& entry) {
  const std::string& name = entry.name;
  if (!name.ends_with(kWeight)) return "not a linear layer's weights";
  if (entry.shape[0] == input.config.vocabulary && !matches("*.[0-9]*", name)) return "an embedding or the head";
  constexpr std::string_view kOut = "out_proj.weight";
  if (name.ends_with(kOut) && input.entries.contains(name.substr(0, name.size() - kOut.size()) + "in_proj_weight")) {
    return "part of PyTorch's own attention, which transformers does not quantize";
  }
  return first_match(kTransformersRules, name);
}

}  // namespace

std::string reason_not_a_layer(const files::Checkpoint& input, const files::Entry& entry, Container container) {
  const bool is_gguf = input.file.kind == "gguf";
  const bool holds_experts = entry.shape.size() == 3 && matches(is_gguf ? "*_exps*" : "*expert*", entry.name);
  if (entry.shape.size() != 2 && !holds_experts) return "not a matrix";
  if (holds_experts && container == Container::kFolder)
    return "the weights of experts, which transformers does not quantize";
  if (std::string reason = first_match(kRules, entry.name); !reason.empty()) return reason;
  if (is_gguf) return reason_in_gguf(input, entry);
  return container == Container::kFolder ? reason_in_folder(input, entry) : "";
}

bool is_stored_transposed(const files::Checkpoint& input, const files::Entry& entry, Container container) {
  if (container != Container::kFolder) return false;
  if (entry.convention == "mxfp4") return input.config.model_type == "gpt_oss" && entry.shape.size() == 3;
  return entry.shape.size() == 2 && std::ranges::count(kConv1dModels, input.config.model_type) > 0 &&
         std::ranges::any_of(kConv1dLayers, [&](const char* pattern) { return matches(pattern, entry.name); });
}

std::vector<std::string> modules_to_skip(const files::Checkpoint& input, const std::vector<Task>& tasks) {
  std::set<std::string> skipped(std::begin(kTiedHeads), std::end(kTiedHeads));
  std::set<std::string> kept;
  std::vector<std::string> quantized;
  for (const Task& task : tasks) {
    const std::string& name = task.entry->name;
    if (task.entry->shape.size() != 2 || !name.ends_with(kWeight)) continue;
    const std::string module = name.substr(0, name.size() - kWeight.size());
    if (task.kept_because.empty()) {
      quantized.push_back(module);
    } else {
      kept.insert(module);
    }
  }
  // An entry also takes the modules whose names end with it.
  for (const std::string& module : quantized) {
    std::erase_if(skipped,
                  [&](const std::string& head) { return module.ends_with(head) || module.starts_with(head + "."); });
    for (size_t at = 1; at < module.size(); ++at) {
      const auto other = kept.find(module.substr(at));
      if (other == kept.end()) continue;
      // An embedding is no linear layer, and needs no entry.
      if (first_match(kRules, *other + std::string(kWeight)) != kEmbedding) {
        input.file.refuse("transformers cannot skip \"{}\" without skipping \"{}\"; include or exclude both", *other,
                          module);
      }
      kept.erase(other);
    }
  }
  skipped.merge(kept);
  return {skipped.begin(), skipped.end()};
}

}  // namespace kernlet::cli
