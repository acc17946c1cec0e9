// A file's or a folder's tensors as a user thinks of them: the parts of a quantized tensor are one.
#pragma once

#include <functional>

#include "core/files/model_config.hpp"
#include "core/files/tensor_file.hpp"

namespace kernlet::files {

// A quantized tensor on the host. Its parts lie in the files where they can, and in copies where they cannot.
struct LoadedQuantized {
  kl_quantized view{};
  std::array<Bytes, KL_MAX_PARTS> copies;

  LoadedQuantized() = default;
  LoadedQuantized(LoadedQuantized&&) = default;
  LoadedQuantized& operator=(LoadedQuantized&&) = default;
  ~LoadedQuantized() = default;

  // Zeroed memory for a part.
  template <class T>
  T* own(int role) {
    copies[role].resize(view.parts[role].bytes);
    view.parts[role].data = copies[role].data();
    return reinterpret_cast<T*>(copies[role].data());
  }
};

// A pruned weight on the host, likewise.
struct LoadedSparse {
  kl_sparse view{};
  std::array<Bytes, 4> copies;
};

// What a pruned weight's description says, beside its shape.
struct SparseForm {
  int32_t vector_length;  // 0 for 2:4.
  int32_t dtype;
};

struct Entry {
  std::string name;
  Shape shape;
  std::vector<std::string> keys;  // The stored tensors that make it up, its values or codes first.

  // These are for quantized tensors.
  std::string convention = {};  // Whose layout it is, such as "gptq".
  Encoding encoding = {};
  int32_t dtype = 0;         // That it decodes to by default.
  std::string problem = {};  // Why it cannot be decoded, though it can be listed.
  // The key of each part that is stored as the core takes it. `convert` makes the others, from copies of the
  // other keys.
  std::map<int, std::string> parts = {};
  std::function<void(const TensorFile&, LoadedQuantized&)> convert = {};

  std::optional<SparseForm> sparse = {};

  [[nodiscard]] bool is_quantized() const { return !convention.empty(); }
};

// As kl_file_options.
struct OpenOptions {
  std::vector<std::string> shards;
  std::optional<MappedFile> quantization_config;
};

class Checkpoint {
 public:
  // A file, a model's folder, or the index in one.
  explicit Checkpoint(const std::string& path, const OpenOptions& options = {});
  Checkpoint(TensorFile stored, ModelConfig model_config);

  // These refuse a name that is missing, or of the other kind. For the second, an empty name means the only one.
  [[nodiscard]] const Entry& find(const std::string& name) const;
  [[nodiscard]] const Entry& find_quantized(const std::string& name) const;
  [[nodiscard]] const StoredTensor& find_plain(const std::string& name) const;

  // Each does what the one before does. The layout is checked against the parts' sizes, and takes no memory.
  void require_decodable(const Entry& entry) const;
  [[nodiscard]] kl_quantized layout_of(const Entry& entry) const;
  [[nodiscard]] LoadedQuantized load(const Entry& entry) const;

  // For an entry that is sparse. The first is without data. Neither reads the offsets or indices.
  [[nodiscard]] kl_sparse sparse_layout_of(const Entry& entry) const;
  [[nodiscard]] LoadedSparse load_sparse(const Entry& entry) const;
  // For the commands that would take its parts for plain tensors.
  void refuse_sparse() const;

  // Its values or codes.
  [[nodiscard]] const StoredTensor& stored(const Entry& entry) const { return file.tensors.at(entry.keys[0]); }
  [[nodiscard]] uint64_t stored_bytes(const Entry& entry) const;
  // Such as "bf16" or "q4_k".
  [[nodiscard]] std::string type_name(const Entry& entry) const;
  // A JSON object. Arrays of more than `most` elements are only counted.
  [[nodiscard]] std::string metadata_json(uint64_t most) const;

  TensorFile file;
  ModelConfig config;  // A single file has one only if its tensors cannot be read without.
  std::map<std::string, Entry> entries;
  std::vector<std::string> warnings;

 private:
  void find_entries();
};

}  // namespace kernlet::files
