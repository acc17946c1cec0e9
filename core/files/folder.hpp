// A model's folder, as transformers saves it: one safetensors file, or shards and their index.
#pragma once

#include "core/files/tensor_file.hpp"

namespace kernlet::files {

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

// Sorted.
std::vector<std::string> names_in(const std::string& folder);

// Each tensor's shard, as a path that stays inside the folder.
std::map<std::string, std::string> read_index(const MappedFile& index);
std::string index_text(const std::map<std::string, std::string>& shard_of, uint64_t total_bytes);

// `index` names the index to follow. If it is empty, the folder is searched for its weights.
TensorFile read_folder(const std::string& folder, std::string index = "");

// Exactly these files, whatever else the folder holds.
TensorFile read_shards(const std::string& folder, const std::vector<std::string>& paths);

}  // namespace kernlet::files
