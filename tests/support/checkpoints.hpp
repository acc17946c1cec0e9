// Reading, changing and writing the files that the tests use.
#pragma once

#include "core/files/checkpoint.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {

// A file or folder of tests/data.
std::string golden(const std::string& name);
std::string copy_of_golden(const std::string& name, const std::string& to);

files::TensorFile open_file(const std::string& path);
HostArray array_of(const files::StoredTensor& stored);
HostArray load_array(const std::string& path, const std::string& name = "weight");
HostArray decoded(const files::Checkpoint& checkpoint, const std::string& name, int32_t dtype = 0);

std::string safetensors_bytes(const std::string& header, std::string_view data = "");
std::string npy_bytes(const std::string& header, std::string_view data, int version = 1);
// These give the path.
std::string save_npy(const std::string& path, const HostArray& array);
std::string save_safetensors(const std::string& path, const std::map<std::string, files::StoredTensor>& tensors);

// It points into the bytes.
files::StoredTensor stored(const std::string& type, const Shape& shape, std::span<const std::byte> bytes);
files::StoredTensor stored(const HostArray& array);

// The text with the first `from` replaced. There must be one.
std::string replaced(std::string text, std::string_view from, std::string_view to);

}  // namespace kernlet::test
