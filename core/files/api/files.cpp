// The C API of libkernlet_files.
#include <kernlet/files.h>

#include <cstring>

#include "core/base/c_interface.hpp"
#include "core/base/fork.hpp"
#include "core/base/json.hpp"
#include "core/files/checkpoint.hpp"
#include "core/files/limits.hpp"
#include "core/files/sparse_file.hpp"

using namespace kernlet;

// NOLINTNEXTLINE(readability-identifier-naming)
struct kl_file {
  kl_file(const char* path, const files::OpenOptions& options)
      : sparse(options.shards.empty() ? files::read_if_sparse(path) : std::nullopt),
        checkpoint(sparse ? files::Checkpoint({path, sparse->kind, {}}, files::ModelConfig{})
                          : files::Checkpoint(path, options)) {
    for (const auto& [name, entry] : checkpoint.entries) listed.emplace_back(&entry, checkpoint.type_name(entry));
    if (sparse)
      listed.emplace_back(&(sparse_entry = {files::kNpyTensorName, {sparse->rows, sparse->columns}, {}}), "f64");
  }

  [[nodiscard]] uint32_t flags_of(const files::Entry& entry) const {
    return sparse || entry.sparse ? KL_FILE_SPARSE : entry.is_quantized() ? KL_FILE_QUANTIZED : 0;
  }

  // The file is a sparse matrix, and then the checkpoint is empty.
  const std::optional<files::SparseFile> sparse;
  files::Entry sparse_entry;
  const files::Checkpoint checkpoint;
  std::vector<std::pair<const files::Entry*, std::string>> listed;  // With its type.
  // What has been handed out, by name. These change only under hold_off_forks.
  std::map<std::string, std::unique_ptr<files::PlainTensor>> plain;
  std::map<std::string, std::unique_ptr<files::LoadedQuantized>> quantized;
  std::map<std::string, std::unique_ptr<HostSparse>> csr;
  std::map<std::string, std::unique_ptr<files::LoadedSparse>> pruned;
};

namespace {

// Fills a struct that may grow. Every release's has at least the fields that this one knows so far.
template <class T>
void give_struct(const char* name, T* target, T value) {
  const uint32_t size = required(name, target).size;
  if (size < sizeof(T) || size > kLargestStruct) {
    fail(KL_INVALID, "{}.size is {}; set it to the size of the struct, {}", name, size, sizeof(T));
  }
  std::memset(target, 0, size);
  value.size = size;
  *target = value;
}

// `make` runs without the lock, so threads convert their tensors side by side.
template <class T, class Make>
T& held_or_made(std::map<std::string, std::unique_ptr<T>>& held, const std::string& name, const Make& make) {
  auto lock = hold_off_forks();
  if (const auto found = held.find(name); found != held.end()) return *found->second;
  lock.unlock();
  std::unique_ptr<T> made(new T(make()));
  lock.lock();
  return *held.try_emplace(name, std::move(made)).first->second;
}

// A name that is missing, or of the other kind, is the caller's fault and not the file's.
const files::Entry& entry_named(const kl_file& file, const char* name) {
  const auto found = file.checkpoint.entries.find(&required("name", name));
  if (file.sparse && name == file.sparse_entry.name) return file.sparse_entry;
  if (found == file.checkpoint.entries.end())
    fail(KL_INVALID, "{}: it has no tensor \"{}\"", file.checkpoint.file.path, name);
  return found->second;
}

const files::Entry& entry_named(const kl_file& file, const char* name, uint32_t flags) {
  const files::Entry& entry = entry_named(file, name);
  if (file.flags_of(entry) != flags) {
    fail(KL_INVALID, "{}: tensor \"{}\" is {}; {} gives it", file.checkpoint.file.path, name,
         file.sparse ? "sparse" : file.checkpoint.type_name(entry),
         file.sparse || entry.sparse ? "kl_file_sparse"
         : entry.is_quantized()      ? "kl_file_quantized"
                                     : "kl_file_tensor");
  }
  return entry;
}

files::OpenOptions options_from(const kl_file_options& given) {
  if (given.shard_count > files::kMostShards)
    fail(KL_INVALID, "options.shard_count is {}, and the limit is {}", given.shard_count, files::kMostShards);
  files::OpenOptions options;
  for (uint64_t i = 0; i < given.shard_count; ++i)
    options.shards.emplace_back(&required("one of options.shards", (&required("options.shards", given.shards))[i]));
  if (given.quantization_config != nullptr)
    options.quantization_config.emplace("the given quantization_config", given.quantization_config);
  return options;
}

}  // namespace

kl_status kl_file_open(const char* path, const kl_file_options* options, kl_file** file) {
  return guarded(__func__, [&] {
    required("file", file) = nullptr;
    *file = new kl_file(&required("path", path), options_from(read_struct("options", options)));
  });
}

kl_status kl_file_close(kl_file* file) {
  delete file;
  return KL_OK;
}

kl_status kl_file_count(kl_file* file, uint64_t* count) {
  return guarded(__func__, [&] { required("count", count) = required("file", file).listed.size(); });
}

kl_status kl_file_list(kl_file* file, uint64_t index, kl_file_entry* entry) {
  return guarded(__func__, [&] {
    const size_t count = required("file", file).listed.size();
    if (index >= count) fail(KL_INVALID, "index is {}, and the file has {} tensors", index, count);
    const auto& [own, type] = file->listed[index];
    give_struct("entry", entry,
                {0, file->flags_of(*own), own->name.c_str(), type.c_str(), own->shape.data(), std::ssize(own->shape),
                 file->sparse ? file->sparse->bytes : file->checkpoint.stored_bytes(*own)});
  });
}

kl_status kl_file_tensor(kl_file* file, const char* name, kl_tensor* tensor) {
  return guarded(__func__, [&] {
    const files::Entry& entry = entry_named(required("file", file), name, 0);
    const auto make = [&] { return files::PlainTensor(entry.name, file->checkpoint.stored(entry)); };
    required("tensor", tensor) = held_or_made(file->plain, entry.name, make).view();
  });
}

kl_status kl_file_quantized(kl_file* file, const char* name, kl_quantized* q) {
  return guarded(__func__, [&] {
    const files::Entry& entry = entry_named(required("file", file), name, KL_FILE_QUANTIZED);
    give_struct("q", q, held_or_made(file->quantized, entry.name, [&] { return file->checkpoint.load(entry); }).view);
  });
}

kl_status kl_file_sparse(kl_file* file, const char* name, kl_sparse* a) {
  return guarded(__func__, [&] {
    const files::Entry& entry = entry_named(required("file", file), name, KL_FILE_SPARSE);
    if (const auto& matrix = file->sparse) {
      give_struct("a", a, held_or_made(file->csr, name, [&matrix = *matrix] { return matrix.csr(); }).view());
    } else {
      give_struct("a", a, held_or_made(file->pruned, name, [&] { return file->checkpoint.load_sparse(entry); }).view);
    }
  });
}

kl_status kl_file_copy(kl_file* file, const void* from, uint64_t bytes, void* to) {
  return guarded(__func__, [&] {
    const std::vector<files::MappedFile>& shards = required("file", file).checkpoint.file.shards;
    if (bytes == 0) return;
    const std::span part(&required("from", static_cast<const std::byte*>(from)), bytes);
    std::byte* const target = &required("to", static_cast<std::byte*>(to));
    const auto home = std::ranges::find_if(shards, [&](const files::MappedFile& each) { return each.holds(part); });
    if (home != shards.end()) {
      home->read(part, target);
    } else {
      std::memcpy(target, from, bytes);
    }
  });
}

kl_status kl_file_release(kl_file* file, const char* name) {
  return guarded(__func__, [&] {
    const files::Entry& entry = entry_named(required("file", file), name);
    const auto lock = hold_off_forks();
    file->plain.erase(entry.name);
    file->quantized.erase(entry.name);
    file->csr.erase(entry.name);
    file->pruned.erase(entry.name);
  });
}

kl_status kl_file_describe(kl_file* file, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const files::Checkpoint& checkpoint = required("file", file).checkpoint;
    std::vector<std::string> warnings(checkpoint.warnings.size());
    std::ranges::transform(checkpoint.warnings, warnings.begin(), json_string);
    give_text(json_object({{"kind", json_string(checkpoint.file.kind)},
                           {"metadata", checkpoint.metadata_json(UINT64_MAX)},
                           {"warnings", json_array(warnings)}}),
              json, capacity, needed);
  });
}
