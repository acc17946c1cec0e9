// The tensors of a safetensors or npy file.
#pragma once

#include <map>
#include <optional>

#include "core/base/client.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::files {

// Packed, row-major and little-endian, but perhaps not aligned.
struct StoredTensor {
  std::string type;  // As safetensors names it, such as "BF16".
  Shape shape;
  std::span<const std::byte> bytes;
};

struct TensorFile {
  MappedFile file;
  std::string kind;  // "safetensors" or "npy"
  std::map<std::string, StoredTensor> tensors = {};
  std::map<std::string, std::string> metadata = {};
  std::shared_ptr<Bytes> converted = {};  // The data of an npy file that was stored in another order.
};

// The name of an npy file's one tensor.
constexpr const char* kNpyTensorName = "weight";

// Tells the format from the contents.
TensorFile open_tensor_file(const std::string& path);

// 0 if safetensors has no such type.
int type_bits(std::string_view type);

// The C API's number for F32, F16 or BF16, and 0 for any other type.
int32_t float_dtype(std::string_view type);
std::string float_type(int32_t dtype);

// A tensor of floats as the C API takes it. It copies only data that is not aligned.
class FloatTensor {
 public:
  FloatTensor(const TensorFile& file, const std::string& name);
  FloatTensor(const FloatTensor&) = delete;
  FloatTensor& operator=(const FloatTensor&) = delete;

  [[nodiscard]] const kl_tensor& view() const { return view_; }

 private:
  Bytes aligned_;
  kl_tensor view_;
};

}  // namespace kernlet::files
