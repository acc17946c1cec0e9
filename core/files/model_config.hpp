// A model's config.json: what it says about quantization, and the same file for a converted model.
#pragma once

#include <optional>

#include "core/base/client.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::files {

// quantization_config, or AutoGPTQ's and AutoAWQ's file of the same.
struct QuantizationConfig {
  bool present = false;
  std::string method;  // In lower case, as are the next.
  std::string layout;  // GPTQ's checkpoint_format, or AWQ's version.
  std::optional<int64_t> group_size;
  std::optional<bool> symmetric;
  Shape block;  // FP8's weight_block_size.
};

struct ModelConfig {
  std::optional<MappedFile> file;
  std::string model_type;
  int64_t vocabulary = 0;
  int32_t dtype = 0;
  QuantizationConfig quantization;
};

ModelConfig read_config(const MappedFile& file);

// The defaults if the folder has none. `quantization` is JSON that takes the place of its quantization_config.
ModelConfig read_config_in(const std::string& folder, const std::optional<MappedFile>& quantization);

// The text of the config, saying that the model is bitsandbytes', but for the modules to skip.
std::string with_bitsandbytes(const MappedFile& config, const Encoding& encoding, int32_t dtype,
                              const std::vector<std::string>& skipped);

// A `dtype` of 0 leaves the config's own.
std::string without_quantization(const MappedFile& config, int32_t dtype);

// Such as "bfloat16". The second gives 0 for any other name.
std::string torch_name(int32_t dtype);
int32_t torch_dtype(std::string_view name);

}  // namespace kernlet::files
