// 4-bit tensors under bitsandbytes' checkpoint keys. docs/formats.md lists them.
#pragma once

#include "core/files/safetensors.hpp"

namespace kernlet::files {

// A quantized tensor as a file describes it.
struct QuantizedEntry {
  std::string name;
  Encoding encoding;  // Its format may be one that the core does not know.
  int32_t dtype = 0;  // Of the original.
  Shape shape;
  float offset = 0;
  std::vector<std::string> keys;  // Every tensor of the file that belongs to it.
};

// By name. Throws if one is incomplete or its description is damaged.
std::map<std::string, QuantizedEntry> find_quantized(const TensorFile& file);

// Checks the parts against the description.
HostQuantized load_quantized(const TensorFile& file, const QuantizedEntry& entry);

// The tensors that `q` will be stored as, and then their contents.
std::vector<PlannedTensor> plan_quantized(const std::string& name, const kl_quantized& q,
                                          const std::string& format_name);
void write_quantized(SafetensorsWriter& writer, const std::string& name, const HostQuantized& q,
                     const std::string& format_name);

}  // namespace kernlet::files
