#include "core/files/checkpoint.hpp"

#include <set>

#include "core/base/paths.hpp"
#include "core/client/format_info.hpp"
#include "core/files/conventions/conventions.hpp"
#include "core/files/folder.hpp"
#include "core/files/gguf.hpp"
#include "core/files/gguf_parts.hpp"
#include "core/files/json_text.hpp"
#include "core/formats/sparse/elements.hpp"

namespace kernlet::files {
namespace {

bool needs_config(const std::pair<const std::string, StoredTensor>& named) {
  const auto ends_key = [&](const char* ending) { return named.first.ends_with(ending); };
  return std::ranges::any_of(std::array{"qweight", "_blocks", "weight_scale"}, ends_key) ||
         named.second.type.starts_with("F8_");
}

}  // namespace

Checkpoint::Checkpoint(const std::string& path, const OpenOptions& options) {
  const fs::path given = path_from(path);
  const std::string parent = given.has_parent_path() ? path_text(given.parent_path()) : ".";
  if (!options.shards.empty()) {
    file = read_shards(path, options.shards);
  } else if (std::error_code ignored; is_directory(given, ignored)) {
    file = read_folder(path);
  } else if (has_suffix(path, kIndexSuffix)) {
    file = read_folder(parent, path_text(given.filename()));
  } else {
    file = with_other_parts(read_tensor_file(MappedFile(path)));
  }
  if (file.kind == "folder") {
    config = read_config_in(file.path, options.quantization_config);
  } else if (file.kind == "safetensors" && std::ranges::any_of(file.tensors, needs_config)) {
    config = read_config_in(parent, options.quantization_config);
  }
  find_entries();
}

Checkpoint::Checkpoint(TensorFile stored, ModelConfig model_config)
    : file(std::move(stored)), config(std::move(model_config)) {
  find_entries();
}

void Checkpoint::find_entries() {
  if (const int64_t parts = gguf_part_count(file); parts > 1) {
    warnings.push_back(
        formatted("it is one of {} parts of a model, and is read alone, since its name does not end as in "
                  "-00001-of-{:05}.gguf",
                  parts, parts));
  }
  Search search{file, config, warnings};
  search.has_group_index =
      std::ranges::any_of(file.tensors, [](const auto& named) { return named.first.ends_with("g_idx"); });
  const auto finders = file.kind == "gguf"
                           ? std::vector{find_gguf}
                           : std::vector{find_native,          find_pruned,      find_bitsandbytes, find_gptq_or_awq,
                                         find_scaled_integers, find_microscaled, find_fp8,          find_mxfp4};
  std::set<std::string> claimed;
  const auto add = [&](Entry entry) {
    for (const std::string& key : entry.keys) {
      if (!claimed.insert(key).second) file.refuse("tensor \"{}\" is described in two formats", key);
    }
    if (entries.contains(entry.name)) file.refuse("tensor \"{}\" is stored in two forms", entry.name);
    entries.emplace(entry.name, std::move(entry));
  };
  for (const auto& [key, tensor] : file.tensors) {
    for (const auto finder : finders) {
      std::optional<Entry> entry = finder(search, key, tensor);
      if (entry && entry->problem.empty()) entry->problem = config.quantization.problem;
      if (entry) add(std::move(*entry));
    }
  }
  for (const auto& [key, tensor] : file.tensors) {
    if (!claimed.contains(key)) add({key, tensor.shape, {key}});
  }
}

const Entry& Checkpoint::find(const std::string& name) const {
  if (const auto found = entries.find(name); found != entries.end()) return found->second;
  if (entries.empty()) file.refuse("it has no tensors");
  file.refuse("it has no tensor \"{}\"; kernlet inspect lists them, such as \"{}\"", name,
              entries.contains(name + ".weight") ? name + ".weight" : entries.begin()->first);
}

const Entry& Checkpoint::find_quantized(const std::string& name) const {
  if (!name.empty()) {
    const Entry& entry = find(name);
    if (entry.is_quantized()) return entry;
    if (entry.sparse) file.refuse("tensor \"{}\" is pruned, as {}; expected a quantized one", name, type_name(entry));
    file.refuse("tensor \"{}\" is plain {}, not quantized; kernlet quantize makes such tensors", name,
                type_name(entry));
  }
  std::vector<const Entry*> quantized;
  for (const auto& [each, entry] : entries) {
    if (entry.is_quantized()) quantized.push_back(&entry);
  }
  if (quantized.empty()) file.refuse("it has no quantized tensor; kernlet quantize makes them");
  if (quantized.size() > 1) {
    file.refuse("it has {} quantized tensors; choose one with --tensor, such as \"{}\"", quantized.size(),
                quantized[0]->name);
  }
  return *quantized[0];
}

const StoredTensor& Checkpoint::find_plain(const std::string& name) const {
  const Entry& entry = find(name);
  if (entry.is_quantized() || entry.sparse)
    file.refuse("tensor \"{}\" is {}, as {}", name, entry.sparse ? "pruned" : "quantized", type_name(entry));
  return stored(entry);
}

void Checkpoint::require_decodable(const Entry& entry) const {
  if (!entry.problem.empty()) {
    fail(KL_UNSUPPORTED, "{}: tensor \"{}\" cannot be decoded: {}", stored(entry).file.path(), entry.name,
         entry.problem);
  }
}

kl_quantized Checkpoint::layout_of(const Entry& entry) const {
  require_decodable(entry);
  const MappedFile& home = stored(entry).file;
  if (entry.shape.size() > KL_MAX_RANK) home.refuse("tensor \"{}\" has more than {} axes", entry.name, +KL_MAX_RANK);
  kl_quantized layout{};
  try {
    layout = describe_quantized(host_tensor(nullptr, entry.dtype, entry.shape), entry.encoding);
  } catch (const Error& error) {
    home.refuse("tensor \"{}\" cannot be decoded: {}", entry.name, error.what());
  }
  for (const auto& [role, key] : entry.parts) {
    const StoredTensor& part = file.tensors.at(key);
    // The codes may be labelled as any type.
    const std::string type = role == KL_PART_CODES ? part.type : part_type(layout, role);
    if (part.bytes.size() != layout.parts[role].bytes || part.type != type) {
      part.file.refuse("tensor \"{}\" has {} bytes of {}; shape {} as {} needs {} bytes of {}", key, part.bytes.size(),
                       part.type, shape_text(entry.shape), entry.encoding.text(), layout.parts[role].bytes, type);
    }
  }
  return layout;
}

LoadedQuantized Checkpoint::load(const Entry& entry) const {
  LoadedQuantized loaded;
  loaded.view = layout_of(entry);
  for (const auto& [role, key] : entry.parts) {
    const auto bytes = aligned(file.tensors.at(key), part_alignment(loaded.view, role), loaded.copies[role]);
    loaded.view.parts[role].data = const_cast<std::byte*>(bytes.data());
  }
  if (!entry.convert) return loaded;
  TensorFile others{file.path, file.kind, {}};
  std::vector<Bytes> held;
  for (const std::string& key : entry.keys) {
    if (std::ranges::any_of(entry.parts, [&](const auto& part) { return part.second == key; })) continue;
    StoredTensor& tensor = others.tensors.emplace(key, file.tensors.at(key)).first->second;
    tensor.bytes = held.emplace_back(tensor.read());
  }
  entry.convert(others, loaded);
  return loaded;
}

uint64_t Checkpoint::stored_bytes(const Entry& entry) const {
  uint64_t bytes = 0;
  for (const std::string& key : entry.keys) bytes += file.tensors.at(key).bytes.size();
  return bytes;
}

std::string Checkpoint::type_name(const Entry& entry) const {
  if (const auto& form = entry.sparse) {
    const std::string values =
        sparse::bits_in(form->dtype) == 4 ? dtype_name(form->dtype) : lower_case(stored(entry).type);
    return form->vector_length == 0   ? "2:4 " + values
           : form->vector_length == 1 ? "csr " + values
                                      : formatted("{}x1 {}", form->vector_length, values);
  }
  return entry.is_quantized() ? entry.encoding.format : lower_case(stored(entry).type);
}

std::string Checkpoint::metadata_json(uint64_t most) const {
  std::vector<std::string> members;
  members.reserve(file.metadata.size() + file.gguf_metadata.size());
  for (const auto& [key, value] : file.metadata)
    members.push_back(exact_json_string(key) + ": " + exact_json_string(value));
  for (const GgufValue& value : file.gguf_metadata)
    members.push_back(exact_json_string(value.key) + ": " + gguf_json(value, most));
  return "{" + join(members, ", ") + "}";
}

}  // namespace kernlet::files
