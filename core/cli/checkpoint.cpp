#include "core/cli/checkpoint.hpp"

namespace kernlet::cli {

Checkpoint::Checkpoint(const std::string& path)
    : file(files::open_tensor_file(path)), quantized(files::find_quantized(file)), dense(file.tensors) {
  for (const auto& [name, entry] : quantized) {
    for (const std::string& key : entry.keys) dense.erase(key);
  }
}

const files::QuantizedEntry& Checkpoint::find_quantized(const std::string& name) const {
  if (const auto found = quantized.find(name); found != quantized.end()) return found->second;
  if (dense.contains(name)) {
    file.file.refuse("tensor \"{}\" is not in a 4-bit format; kernlet quantize makes one", name);
  }
  if (quantized.empty()) file.file.refuse("it has no tensor in a 4-bit format; kernlet quantize makes them");
  const std::string& example =
      quantized.contains(name + ".weight") ? quantized.at(name + ".weight").name : quantized.begin()->first;
  if (!name.empty()) {
    file.file.refuse("it has no tensor \"{}\"; kernlet inspect lists them, such as \"{}\"", name, example);
  }
  if (quantized.size() > 1) {
    file.file.refuse("it has {} quantized tensors; choose one with --tensor, such as \"{}\"", quantized.size(),
                     example);
  }
  return quantized.begin()->second;
}

uint64_t Checkpoint::stored_bytes(const files::QuantizedEntry& entry) const {
  uint64_t bytes = 0;
  for (const std::string& key : entry.keys) bytes += file.tensors.at(key).bytes.size();
  return bytes;
}

}  // namespace kernlet::cli
