#include "core/files/tensor_file.hpp"

#include "core/files/npy.hpp"
#include "core/files/safetensors.hpp"

namespace kernlet::files {
namespace {

constexpr std::pair<std::string_view, int> kTypeBits[] = {
    {"BOOL", 8},    {"U8", 8},      {"I8", 8},          {"F8_E4M3", 8},    {"F8_E5M2", 8}, {"F8_E8M0", 8},
    {"U16", 16},    {"I16", 16},    {"F16", 16},        {"BF16", 16},      {"U32", 32},    {"I32", 32},
    {"F32", 32},    {"U64", 64},    {"I64", 64},        {"F64", 64},       {"C64", 64},    {"F4", 4},
    {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}};

constexpr std::pair<std::string_view, int32_t> kFloatTypes[] = {{"F32", KL_F32}, {"F16", KL_F16}, {"BF16", KL_BF16}};

// Files that people have in place of the one they mean.
constexpr std::pair<std::string_view, const char*> kOtherKinds[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the data; run git lfs pull"},
    {"PK\x03\x04", "a zip archive, such as a PyTorch .bin or a NumPy .npz; save it as safetensors or npy"},
    {"\x80\x02", "a pickle; save it as safetensors or npy"},
    {"GGUF", "a GGUF file, which this version does not read"}};

}  // namespace

TensorFile open_tensor_file(const std::string& path) {
  const MappedFile file(path);
  if (is_npy(file)) return read_npy(file);
  if (is_safetensors(file)) return read_safetensors(file);
  for (const auto& [start, kind] : kOtherKinds) {
    if (file.text().starts_with(start)) file.refuse("it is {}", kind);
  }
  file.refuse("it is neither a safetensors nor an npy file");
}

int type_bits(std::string_view type) {
  const auto* found = std::ranges::find(kTypeBits, type, &std::pair<std::string_view, int>::first);
  return found != std::end(kTypeBits) ? found->second : 0;
}

int32_t float_dtype(std::string_view type) {
  for (const auto& [name, dtype] : kFloatTypes) {
    if (name == type) return dtype;
  }
  return 0;
}

std::string float_type(int32_t dtype) {
  return std::string(std::ranges::find(kFloatTypes, dtype, &std::pair<std::string_view, int32_t>::second)->first);
}

FloatTensor::FloatTensor(const TensorFile& file, const std::string& name) {
  const auto found = file.tensors.find(name);
  if (found == file.tensors.end()) file.file.refuse("it has no tensor \"{}\"; kernlet inspect lists them", name);
  const StoredTensor& stored = found->second;
  const int32_t dtype = float_dtype(stored.type);
  if (dtype == 0) file.file.refuse("\"{}\" is of type {}; expected F32, F16 or BF16", name, stored.type);
  if (stored.shape.size() > KL_MAX_RANK) file.file.refuse("\"{}\" has more than {} axes", name, +KL_MAX_RANK);
  const bool aligned = reinterpret_cast<uintptr_t>(stored.bytes.data()) % element_bytes(dtype) == 0;
  if (!aligned) aligned_.assign(stored.bytes.begin(), stored.bytes.end());
  view_ = host_tensor(aligned ? stored.bytes.data() : aligned_.data(), dtype, stored.shape);
}

}  // namespace kernlet::files
