#include "tests/support/checkpoints.hpp"

#include <filesystem>

#include "core/files/npy.hpp"
#include "core/files/safetensors.hpp"

namespace kernlet::test {

std::string golden(const std::string& name) { return formatted("{}/{}", KERNLET_TEST_FILES, name); }

std::string copy_of_golden(const std::string& name, const std::string& to) {
  std::filesystem::copy(golden(name), to);
  return to;
}

files::TensorFile open_file(const std::string& path) { return files::read_tensor_file(files::MappedFile(path)); }

HostArray array_of(const files::StoredTensor& stored) {
  HostArray array(files::dtype_of(stored.type), stored.shape);
  array.bytes.assign(stored.bytes.begin(), stored.bytes.end());
  return array;
}

HostArray load_array(const std::string& path, const std::string& name) {
  return array_of(files::Checkpoint(path).file.tensors.at(name));
}

HostArray decoded(const files::Checkpoint& checkpoint, const std::string& name, int32_t dtype) {
  const files::Entry& entry = checkpoint.find_quantized(name);
  return dequantize_on_host(cpu_context().get(), checkpoint.load(entry).view, dtype != 0 ? dtype : entry.dtype);
}

std::string safetensors_bytes(const std::string& header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8).append(header).append(data);
}

std::string npy_bytes(const std::string& header, std::string_view data, int version) {
  const uint64_t length = header.size();
  return formatted("\x93NUMPY{:c}{:c}", version, 0)
      .append(reinterpret_cast<const char*>(&length), version == 1 ? 2 : 4)
      .append(header)
      .append(data);
}

std::string save_npy(const std::string& path, const HostArray& array) {
  files::OutputFile file(path, true);
  files::write_npy(file, array);
  return path;
}

std::string save_safetensors(const std::string& path, const std::map<std::string, files::StoredTensor>& tensors) {
  files::OutputFile file(path, true);
  std::vector<files::PlannedTensor> plan;
  plan.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) plan.push_back({name, tensor.type, tensor.shape});
  const auto writer = files::safetensors_writer(file, plan, {});
  for (const auto& [name, tensor] : tensors) writer->append(name, tensor.bytes);
  writer->finish();
  file.commit();
  return path;
}

files::StoredTensor stored(const std::string& type, const Shape& shape, std::span<const std::byte> bytes) {
  return {type, shape, bytes, files::MappedFile("memory", "")};
}

files::StoredTensor stored(const HostArray& array) {
  return stored(files::type_of(array.dtype), array.shape, array.bytes);
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

}  // namespace kernlet::test
