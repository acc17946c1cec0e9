// The ways in which checkpoints spread a quantized tensor over stored ones. docs/reference/checkpoints.md lists
// their keys.
#pragma once

#include <optional>

#include "core/files/checkpoint.hpp"
#include "core/files/tensor_writer.hpp"

namespace kernlet::files {

struct Search {
  const TensorFile& file;
  const ModelConfig& config;
  std::vector<std::string>& warnings;
  bool has_group_index = false;  // Whether any layer has GPTQ's g_idx.

  // Adds a stored tensor to the entry's keys. Refuses if it is missing.
  const StoredTensor& claim(Entry& entry, const std::string& key) const;
  // The same, for one that is a part as it stands.
  void claim_part(Entry& entry, int role, const std::string& key) const;
  // For a tensor that does not record its original type.
  [[nodiscard]] int32_t model_dtype() const { return config.dtype != 0 ? config.dtype : KL_F32; }
};

// Each is shown every stored tensor, and answers to one of each quantized tensor's.
std::optional<Entry> find_gguf(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_native(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_pruned(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_bitsandbytes(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_gptq_or_awq(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_scaled_integers(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_microscaled(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_fp8(Search& search, const std::string& key, const StoredTensor& tensor);
std::optional<Entry> find_mxfp4(Search& search, const std::string& key, const StoredTensor& tensor);

// The start of a key, up to its last dot and with it.
inline std::string layer_of(const std::string& key) { return key.substr(0, key.rfind('.') + 1); }

// Each gives the reason why a layer cannot be decoded, or nothing. The first looks for a tensor that the entry has not
// claimed, and that is a further step in decoding or running it. The second claims zero points that are all 0.
std::string further_step_of(const Search& search, const Entry& entry, const std::string& layer);
std::string without_zero_points(const Search& search, Entry& entry, const std::string& layer);

// Whether the key's last component is a name that quantizers give to scales or zero points.
bool is_named_as_scales(std::string_view key);

// Codes that have scales beside them, in a layout that no finder reads. The checkpoint lists both as plain tensors.
struct ForeignLayer {
  const Entry* codes;
  std::string scales;
};
std::optional<ForeignLayer> find_foreign(const Checkpoint& checkpoint);

// The type of a part's elements, as safetensors names it.
std::string part_type(const kl_quantized& q, int role);

// One of the tensors that a quantized one is stored as.
struct StoredForm {
  PlannedTensor plan;
  int role = -1;  // The part that it is. Otherwise `make` gives its bytes.
  std::function<Bytes(const HostQuantized&)> make = {};
};

// For safetensors: under bitsandbytes' keys if it has any for this tensor, and otherwise under kernlet's own.
std::vector<StoredForm> safetensors_form(const std::string& name, const kl_quantized& layout,
                                         const std::string& format);

// Empty if bitsandbytes has no keys for it.
std::vector<StoredForm> bitsandbytes_form(const std::string& name, const kl_quantized& layout,
                                          const std::string& format);
std::vector<StoredForm> native_form(const std::string& name, const kl_quantized& layout, const std::string& format);
// For a matrix in int4_grouped, int8_grouped, fp8_e4m3 or mxfp4.
std::vector<StoredForm> compressed_tensors_form(const std::string& name, const kl_quantized& layout);

// A part as a vector of its elements.
StoredForm part_form(const std::string& key, const kl_quantized& layout, int role);
StoredForm text_form(const std::string& key, const std::function<std::string(const HostQuantized&)>& make);

}  // namespace kernlet::files
