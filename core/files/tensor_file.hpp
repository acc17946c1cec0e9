// Tensors as they are stored, in one file or in a model's shards.
#pragma once

#include <map>

#include "core/client/host_array.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::files {

// Packed, row-major and little-endian, but perhaps not aligned.
struct StoredTensor {
  std::string type;  // As safetensors or GGUF names it, such as "BF16" or "Q4_K".
  Shape shape;
  std::span<const std::byte> bytes;
  MappedFile file;

  // The bytes, by MappedFile::read.
  [[nodiscard]] Bytes read() const;
};

// A typed value of a GGUF file, as it is stored.
struct GgufValue {
  std::string key;
  uint32_t type;
  std::string_view bytes;
};

struct TensorFile {
  std::string path;
  std::string kind;  // "safetensors", "gguf", "npy" or "folder"
  std::vector<MappedFile> shards;
  std::map<std::string, StoredTensor> tensors = {};
  std::map<std::string, std::string> metadata = {};  // Of safetensors.
  std::vector<GgufValue> gguf_metadata = {};
  std::shared_ptr<Bytes> converted = {};  // The data of an npy file that was stored in another order.

  // Null if there is none.
  [[nodiscard]] const StoredTensor* find(const std::string& name) const;
  [[nodiscard]] uint64_t bytes() const;

  // Refuses a name that is there already, or that a C string cannot hold.
  void add(const std::string& name, const StoredTensor& tensor);
  void refuse_overlaps() const;

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    refuse_path(path, pattern, arguments...);
  }
};

// The name of an npy file's one tensor.
constexpr const char* kNpyTensorName = "weight";

// Tells the format from the contents.
TensorFile read_tensor_file(const MappedFile& file);

// 0 if safetensors has no such type.
int type_bits(std::string_view type);

// The C API's number for a type, or 0. The second takes only F32, F16 and BF16.
int32_t dtype_of(std::string_view type);
int32_t float_dtype(std::string_view type);
std::string type_of(int32_t dtype);

// The bytes where they are, or a copy in `spare` if they are not aligned.
std::span<const std::byte> aligned(const StoredTensor& stored, int64_t alignment, Bytes& spare);

// A tensor as the C API takes it.
class PlainTensor {
 public:
  PlainTensor(const std::string& name, const StoredTensor& stored);
  PlainTensor(const PlainTensor&) = delete;
  PlainTensor& operator=(const PlainTensor&) = delete;

  [[nodiscard]] const kl_tensor& view() const { return view_; }

 private:
  Bytes spare_;
  kl_tensor view_;
};

}  // namespace kernlet::files
