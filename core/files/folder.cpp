#include "core/files/folder.hpp"

#include "core/base/paths.hpp"
#include "core/files/json_input.hpp"
#include "core/files/limits.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kSuffix = ".safetensors";

// The file or index to start from, in the order that transformers looks.
std::string find_weights(const std::string& folder) {
  const std::vector<std::string> names = names_in(folder);
  const auto ending_in = [&](std::string_view suffix) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const std::string& name) { return has_suffix(name, suffix) && !name.starts_with('.'); });
    return found;
  };
  for (const std::string_view suffix : {kSuffix, kIndexSuffix}) {
    if (std::ranges::binary_search(names, formatted("model{}", suffix))) return formatted("model{}", suffix);
  }
  for (const std::string_view suffix : {kIndexSuffix, kSuffix}) {
    const std::vector<std::string> found = ending_in(suffix);
    if (found.empty()) continue;
    if (suffix == kSuffix && found[0].find("-of-") != std::string::npos) {
      refuse_path(folder, "it has the shard {}, but no model{}", found[0], kIndexSuffix);
    }
    if (found.size() > 1) refuse_path(folder, "it has both {} and {}; name the one to read", found[0], found[1]);
    return found[0];
  }
  for (const char* suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const auto found = ending_in(suffix); !found.empty()) {
      refuse_path(folder, "its weights, {}, are a pickle, which kernlet does not read; save them as safetensors",
                  found[0]);
    }
  }
  if (const auto found = ending_in(".gguf"); !found.empty()) {
    refuse_path(folder, "it is a folder of GGUF files; name one, such as {}", found[0]);
  }
  refuse_path(folder, "it is a folder without safetensors weights");
}

// By its name alone: a download cache links each file to a place outside.
bool stays_inside(const std::string& shard) {
  const fs::path path = path_from(shard);
  return !shard.empty() && shard.find_first_of(std::string_view("\0\\", 2)) == std::string::npos &&
         !path.has_root_path() && std::find(path.begin(), path.end(), "..") == path.end();
}

void add_shard(TensorFile& model, const std::string& path) {
  const TensorFile shard = read_tensor_file(MappedFile(path));
  if (shard.kind != "safetensors") shard.refuse("it is not a safetensors file");
  for (const auto& [name, tensor] : shard.tensors) model.add(name, tensor);
  model.shards.push_back(shard.shards[0]);
  model.metadata.insert(shard.metadata.begin(), shard.metadata.end());
}

}  // namespace

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path_from(folder), error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(path_text(entry->path().filename()));
  }
  if (error) refuse_path(folder, "cannot list it: {}", error.message());
  std::ranges::sort(names);
  return names;
}

std::map<std::string, std::string> read_index(const MappedFile& index) {
  const nlohmann::json json = parse_object(index, "it", index.text());
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || map->empty()) index.refuse("it has no weight_map that names a tensor");
  std::map<std::string, std::string> shard_of;
  for (const auto& [name, shard] : map->items()) {
    if (!shard.is_string()) index.refuse("the shard of tensor \"{}\" is not a file's name", name);
    const auto path = shard.get<std::string>();
    if (!stays_inside(path)) index.refuse("it puts tensor \"{}\" in \"{}\", which is outside its folder", name, path);
    shard_of[name] = path_text(path_from(path).lexically_normal());
  }
  return shard_of;
}

std::string index_text(const std::map<std::string, std::string>& shard_of, uint64_t total_bytes) {
  return nlohmann::json{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", shard_of}}.dump(2) + "\n";
}

TensorFile read_folder(const std::string& folder, std::string index) {
  const auto path_of = [&](const std::string& name) { return path_in(folder, name); };
  TensorFile model{folder, "folder", {}};
  if (index.empty()) index = find_weights(folder);
  if (!has_suffix(index, kIndexSuffix)) {
    add_shard(model, path_of(index));
    return model;
  }

  const MappedFile index_file(path_of(index));
  const std::map<std::string, std::string> shard_of = read_index(index_file);
  std::map<std::string, std::string> a_tensor_in;
  for (const auto& [name, shard] : shard_of) a_tensor_in.emplace(shard, name);
  if (a_tensor_in.size() > kMostShards)
    index_file.refuse("it names {} shards, and the limit is {}", a_tensor_in.size(), kMostShards);
  for (const auto& [shard, name] : a_tensor_in) {
    if (std::error_code error; !fs::exists(path_from(path_of(shard)), error) && !error) {
      index_file.refuse("the shard {}, which holds tensor \"{}\", is missing", shard, name);
    }
    add_shard(model, path_of(shard));
  }
  for (const auto& [name, shard] : shard_of) {
    const StoredTensor* tensor = model.find(name);
    if (tensor == nullptr || tensor->file.path() != path_of(shard)) {
      index_file.refuse("it puts tensor \"{}\" in {}, which does not have it", name, shard);
    }
  }
  return model;
}

TensorFile read_shards(const std::string& folder, const std::vector<std::string>& paths) {
  TensorFile model{folder, "folder", {}};
  for (const std::string& path : paths) add_shard(model, path);
  return model;
}

}  // namespace kernlet::files
