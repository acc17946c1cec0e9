#include "core/cli/roles.hpp"

#include "core/cli/layers.hpp"

namespace kernlet::cli {
namespace {

constexpr std::pair<std::string_view, const char*> kGgufNames[] = {
    {".self_attn.q_proj.weight", "attn_q"},      {".self_attn.k_proj.weight", "attn_k"},
    {".self_attn.v_proj.weight", "attn_v"},      {".self_attn.qkv_proj.weight", "attn_qkv"},
    {".self_attn.o_proj.weight", "attn_output"}, {".mlp.gate_proj.weight", "ffn_gate"},
    {".mlp.up_proj.weight", "ffn_up"},           {".mlp.gate_up_proj.weight", "ffn_up"},
    {".mlp.down_proj.weight", "ffn_down"}};

constexpr std::pair<const char*, Role> kRoles[] = {{"output.weight", Role::kHead},
                                                   {"*lm_head.weight", Role::kHead},
                                                   {"token_embd.weight", Role::kEmbedding},
                                                   {"per_layer_token_embd.weight", Role::kEmbedding},
                                                   {"*attn_qkv.weight", Role::kValue},
                                                   {"*attn_qkv_gate.weight", Role::kValue},
                                                   {"*attn_kv_b.weight", Role::kValue},
                                                   {"*attn_v.weight", Role::kValue},
                                                   {"*attn_k.weight", Role::kKey},
                                                   {"*attn_q.weight", Role::kQuery},
                                                   {"*attn_output.weight", Role::kAttentionOutput},
                                                   {"*ffn_up*", Role::kUp},
                                                   {"*ffn_gate*", Role::kGate},
                                                   {"*ffn_down*", Role::kDown}};

}  // namespace

std::string gguf_name_of(const std::string& name) {
  const std::string layer = layer_of(name);
  const int64_t number = layer_number_of(name);
  if (!layer.ends_with(formatted("model.layers.{}", number)) || matches("*vis*", layer)) return name;
  for (const auto& [end, own] : kGgufNames) {
    if (name.substr(layer.size()) == end) return formatted("blk.{}.{}.weight", number, own);
  }
  return name;
}

Role role_of(const std::string& name) {
  const std::string own = gguf_name_of(name);
  const auto* found = std::ranges::find_if(kRoles, [&](const auto& rule) { return matches(rule.first, own); });
  return found != std::end(kRoles) ? found->second : Role::kOther;
}

std::string layer_of(const std::string& name) {
  for (size_t first = 0, dot = 0; (dot = name.find('.', first)) != std::string::npos; first = dot + 1) {
    if (parse_number<uint32_t>(std::string_view(name).substr(first, dot - first))) return name.substr(0, dot);
  }
  return module_of(name).empty() ? name : module_of(name);
}

int64_t layer_number_of(const std::string& name) {
  const std::string layer = layer_of(name);
  const auto number = parse_number<uint32_t>(layer.substr(layer.rfind('.') + 1));
  return number ? int64_t{*number} : -1;
}

}  // namespace kernlet::cli
