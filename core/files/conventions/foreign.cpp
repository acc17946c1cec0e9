// What can be told of the layouts that kernlet does not read: which tensors are their codes and their scales.
#include <set>

#include "core/files/conventions/conventions.hpp"

namespace kernlet::files {
namespace {

// The last component of a key, and what comes before its dot.
std::string_view leaf_of(std::string_view key) { return key.substr(key.rfind('.') + 1); }
std::string_view parent_of(std::string_view key) {
  return key.substr(0, key.find('.') == key.npos ? 0 : key.rfind('.'));
}

bool may_be_codes(const StoredTensor& tensor) {
  const std::string& type = tensor.type;
  return tensor.shape.size() >= 2 && float_dtype(type) == 0 && type != "F64" && type != "I64" && type != "BOOL";
}

}  // namespace

bool is_named_as_scales(std::string_view key) {
  // Of compressed-tensors, ModelOpt, ComfyUI, MLX, HQQ, quanto, bitsandbytes, AQLM, EXL3 and Marlin, among others.
  constexpr std::string_view kWords[] = {"scale",  "scales", "qscale", "wscales", "zero", "zeros",     "qzeros",
                                         "biases", "absmax", "amax",   "scb",     "suh",  "codebooks", "svh"};
  const std::string leaf = lower_case(leaf_of(key));
  return leaf == "s" || std::ranges::any_of(split(leaf, '_'), [&](const std::string& word) {
           return std::ranges::count(kWords, word) > 0;
         });
}

std::optional<ForeignLayer> find_foreign(const Checkpoint& checkpoint) {
  std::map<std::string_view, std::string_view> scales_in;
  for (const auto& [name, entry] : checkpoint.entries) {
    if (!entry.is_quantized() && is_named_as_scales(name)) scales_in.emplace(parent_of(name), name);
  }
  for (const auto& [name, entry] : checkpoint.entries) {
    if (entry.is_quantized() || !may_be_codes(checkpoint.stored(entry)) || is_named_as_scales(name)) continue;
    // Arrays that merely share a file belong to no layer.
    if (parent_of(name).empty() && name.find("weight") == std::string::npos) continue;
    for (const std::string_view layer : {std::string_view(name), parent_of(name)}) {
      if (const auto scales = scales_in.find(layer); scales != scales_in.end())
        return ForeignLayer{&entry, std::string(scales->second)};
    }
  }
  return std::nullopt;
}

}  // namespace kernlet::files
