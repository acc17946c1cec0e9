#include "core/files/tensor_file.hpp"

#include "core/base/text.hpp"
#include "core/files/gguf.hpp"
#include "core/files/limits.hpp"
#include "core/files/npy.hpp"
#include "core/files/safetensors.hpp"

namespace kernlet::files {
namespace {

struct Type {
  std::string_view name;
  int bits;
  int32_t dtype = 0;
};

constexpr Type kTypes[] = {{"F32", 32, KL_F32},  {"F16", 16, KL_F16}, {"BF16", 16, KL_BF16}, {"F64", 64, KL_F64},
                           {"BOOL", 8, KL_BOOL}, {"U8", 8, KL_U8},    {"U16", 16, KL_U16},   {"U32", 32, KL_U32},
                           {"U64", 64, KL_U64},  {"I8", 8, KL_I8},    {"I16", 16, KL_I16},   {"I32", 32, KL_I32},
                           {"I64", 64, KL_I64},  {"F8_E4M3", 8},      {"F8_E5M2", 8},        {"F8_E8M0", 8},
                           {"F8_E4M3FNUZ", 8},   {"F8_E5M2FNUZ", 8},  {"C64", 64},           {"F4", 4},
                           {"F6_E2M3", 6},       {"F6_E3M2", 6}};

Type type_named(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &Type::name);
  return found != std::end(kTypes) ? *found : Type{name, 0};
}

constexpr const char* kPickle = "a pickle, which kernlet does not read; save it as safetensors or npy";

// Files that people have in place of the one they mean.
constexpr std::pair<std::string_view, const char*> kOtherKinds[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the data; run git lfs pull"},
    {"PK\x03\x04",
     "a zip archive, such as a PyTorch pickle (.bin, .pt) or a NumPy .npz; save it as safetensors or npy"},
    {"\x80\x02", kPickle},
    {"\x80\x03", kPickle},
    {"\x80\x04", kPickle},
    {"\x80\x05", kPickle}};

}  // namespace

Bytes StoredTensor::read() const {
  Bytes copy(bytes.size());
  file.read(bytes, copy.data());
  return copy;
}

const StoredTensor* TensorFile::find(const std::string& name) const {
  const auto found = tensors.find(name);
  return found != tensors.end() ? &found->second : nullptr;
}

uint64_t TensorFile::bytes() const {
  uint64_t total = 0;
  for (const MappedFile& shard : shards) total += shard.bytes().size();
  return total;
}

void TensorFile::add(const std::string& name, const StoredTensor& tensor) {
  if (name.find('\0') != std::string::npos)
    tensor.file.refuse("the name of tensor \"{}\" holds a NUL", printable(name));
  if (tensors.size() == kMostEntries) refuse("it has more than the limit of {} tensors", kMostEntries);
  if (const auto [other, is_new] = tensors.emplace(name, tensor); !is_new) {
    tensor.file.refuse("tensor \"{}\" is in {} already", name, other->second.file.path());
  }
}

void TensorFile::refuse_overlaps() const {
  std::multimap<const std::byte*, const std::pair<const std::string, StoredTensor>*> by_start;
  for (const auto& entry : tensors) {
    if (!entry.second.bytes.empty()) by_start.emplace(entry.second.bytes.data(), &entry);
  }
  const std::pair<const std::string, StoredTensor>* previous = nullptr;
  for (const auto& [start, entry] : by_start) {
    if (previous != nullptr && start < previous->second.bytes.data() + previous->second.bytes.size()) {
      refuse("tensors \"{}\" and \"{}\" overlap", previous->first, entry->first);
    }
    previous = entry;
  }
}

TensorFile read_tensor_file(const MappedFile& file) {
  if (file.text().empty()) file.refuse("it is empty");
  if (is_npy(file)) return read_npy(file);
  if (is_gguf(file)) return read_gguf(file);
  if (is_safetensors(file)) return read_safetensors(file);
  for (const auto& [start, kind] : kOtherKinds) {
    if (file.text().starts_with(start)) file.refuse("it is {}", kind);
  }
  file.refuse("it is not a safetensors, GGUF or npy file{}", file.text().size() <= 8 ? ", or is cut short" : "");
}

int type_bits(std::string_view type) { return type_named(type).bits; }
int32_t dtype_of(std::string_view type) { return type_named(type).dtype; }
int32_t float_dtype(std::string_view type) { return is_float_dtype(dtype_of(type)) ? dtype_of(type) : 0; }
std::string type_of(int32_t dtype) { return std::string(std::ranges::find(kTypes, dtype, &Type::dtype)->name); }

std::span<const std::byte> aligned(const StoredTensor& stored, int64_t alignment, Bytes& spare) {
  if (reinterpret_cast<uintptr_t>(stored.bytes.data()) % alignment == 0) return stored.bytes;
  return spare = stored.read();
}

PlainTensor::PlainTensor(const std::string& name, const StoredTensor& stored) {
  const int32_t dtype = dtype_of(stored.type);
  if (dtype == 0 || stored.shape.size() > KL_MAX_RANK) {
    fail(KL_UNSUPPORTED, "{}: tensor \"{}\" is {} with {} axes, which a kl_tensor cannot describe", stored.file.path(),
         name, stored.type, stored.shape.size());
  }
  view_ = host_tensor(aligned(stored, element_bytes(dtype), spare_).data(), dtype, stored.shape);
}

}  // namespace kernlet::files
