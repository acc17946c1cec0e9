#include "core/cli/conversion.hpp"

#include <nlohmann/json.hpp>
#include <set>

#include "core/base/paths.hpp"
#include "core/base/system.hpp"
#include "core/cli/losses.hpp"
#include "core/files/folder.hpp"
#include "core/files/inputs.hpp"
#include "core/files/npy.hpp"
#include "core/files/output_folder.hpp"
#include "core/files/placing.hpp"
#include "core/files/safetensors.hpp"

namespace kernlet::cli {
namespace {

// Other copies of the weights, and what describes them, would be wrong in the output.
constexpr std::string_view kWeightSuffixes[] = {".safetensors", ".index.json", ".bin",    ".pt",      ".pth",
                                                ".ckpt",        ".gguf",       ".h5",     ".msgpack", ".onnx",
                                                ".onnx_data",   ".ot",         ".tflite", ".npz"};

bool is_copied(const std::string& path, const std::string& name) {
  std::error_code ignored;
  return fs::is_regular_file(path_from(path), ignored) && std::ranges::count(files::kQuantizationFiles, name) == 0 &&
         std::ranges::none_of(kWeightSuffixes,
                              [&](std::string_view suffix) { return files::has_suffix(name, suffix); });
}

struct Outcome {
  uint64_t bytes = 0;
  double error = 0;
};

class Converter {
 public:
  Converter(const Options& options, const files::Checkpoint& input, Conversion conversion)
      : options_(options), input_(input), conversion_(std::move(conversion)) {
    std::map<std::string, size_t> shard_numbers;
    for (const files::MappedFile& shard : input.file.shards) shard_numbers.emplace(shard.path(), shard_numbers.size());
    std::ranges::sort(conversion_.tasks, {}, [&](const Task& task) {
      const files::StoredTensor& stored = input.stored(*task.entry);
      return std::tuple(shard_numbers.at(stored.file.path()), stored.bytes.data(), std::string_view(task.entry->name));
    });
  }

  void write() {
    std::optional<files::OutputFile> chart;
    if (!options_.chart.empty()) chart.emplace(options_.chart, options_.force);
    if (conversion_.container == Container::kFolder) {
      write_folder();
    } else {
      if (input_.file.kind != "folder" && input_.file.shards.size() == 1 && options_.tensor.empty() &&
          (conversion_.container != Container::kNpy || input_.entries.size() == 1))
        files::allow_in_place(options_.input, options_.output);
      files::OutputFile output(options_.output, options_.force);
      ProgressBar progress = start();
      write_file(output, conversion_.tasks, progress);
      output.commit();
    }
    if (!chart) return;
    chart->write(0, losses_.chart());
    chart->commit();
  }

  void print() {
    std::ranges::sort(conversion_.tasks, {}, [](const Task& task) { return std::string_view(task.entry->name); });
    Json list = Json::array();
    Table table = {{"tensor", "shape", "type", "before", "after", ""}};
    size_t converted = 0;
    for (const Task& task : conversion_.tasks) {
      const files::Entry& entry = *task.entry;
      const auto [bytes, error] = outcomes_.at(entry.name);
      const bool kept = !task.kept_because.empty();
      converted += kept ? 0 : 1;
      list.push_back({{"name", entry.name},
                      {"shape", entry.shape},
                      {"type", task.type},
                      {"bytes_before", input_.stored_bytes(entry)},
                      {"bytes_after", bytes},
                      {"error", kept ? Json() : Json(error)},
                      {"kept", kept ? Json(task.kept_because) : Json()},
                      {"note", task.note.empty() ? Json() : Json(task.note)}});
      table.push_back({entry.name, shape_text(entry.shape), task.type, size_text(input_.stored_bytes(entry)),
                       size_text(bytes),
                       kept ? formatted("kept: {}", task.kept_because)
                            : formatted("error {:.2f}%{}{}", 100 * error, task.note.empty() ? "" : "; ", task.note)});
    }
    if (options_.json) {
      Json result = {{"output", options_.output},
                     {"bytes_before", input_.file.bytes()},
                     {"bytes_after", output_bytes_},
                     {"tensors", list},
                     {"copied", copied_},
                     {"not_copied", not_copied_}};
      if (conversion_.tells_losses) losses_.add_to(result);
      print_json(result);
      return;
    }
    print_table(table);
    losses_.print();
    if (!copied_.empty()) print_line(formatted("Copied: {}", join(copied_, ", ")));
    if (!not_copied_.empty()) print_line(formatted("Not copied: {}", join(not_copied_, ", ")));
    print_line(formatted("Wrote {}: {} from {}, with {} of {} tensors converted.", options_.output,
                         size_text(output_bytes_), size_text(input_.file.bytes()), converted,
                         conversion_.tasks.size()));
  }

 private:
  ProgressBar start() {
    if (conversion_.prepare) losses_.set_calibration(conversion_.prepare());
    uint64_t total = 0;
    for (const Task& task : conversion_.tasks) total += input_.stored_bytes(*task.entry);
    return ProgressBar(total);
  }

  void write_file(files::OutputFile& output, std::span<const Task> tasks, ProgressBar& progress) {
    std::vector<files::PlannedTensor> plan;
    for (const Task& task : tasks) plan.insert(plan.end(), task.outputs.begin(), task.outputs.end());
    std::unique_ptr<files::TensorWriter> writer;
    if (conversion_.container == Container::kGguf) {
      writer = files::gguf_writer(output, plan, input_.file, conversion_.file_type);
    } else if (conversion_.container == Container::kNpy) {
      writer = files::npy_writer(output, plan.at(0));
    } else {
      std::map<std::string, std::string> metadata = input_.file.metadata;
      metadata.erase("_quantization_metadata");  // ComfyUI's list of the layers that were quantized.
      if (conversion_.container == Container::kFolder) metadata.emplace("format", "pt");
      writer = files::safetensors_writer(output, plan, metadata);
    }
    for (const Task& task : tasks) {
      Outcome& outcome = outcomes_[task.entry->name];
      outcome.error = task.run(*writer);
      if (task.kept_because.empty()) losses_.add(task.entry->name, element_count(task.entry->shape), outcome.error);
      input_.stored(*task.entry).file.require_unchanged();
      for (const files::PlannedTensor& tensor : task.outputs) outcome.bytes += writer->bytes_of(tensor.name);
      progress.advance(input_.stored_bytes(*task.entry));
    }
    output_bytes_ += writer->finish();
  }

  // A shard for each of the input's.
  void write_folder() {
    if (std::error_code ignored; fs::equivalent(path_from(input_.file.path), path_from(options_.output), ignored)) {
      fail(KL_INVALID, "{}: it is the input's own folder; name another", options_.output);
    }
    files::OutputFolder output(options_.output, options_.force);
    const unsigned permissions = files::permissions_from_inputs();
    copy_other_files(output);
    output.add(files::kConfigName, permissions).write(0, conversion_.config);

    ProgressBar progress = start();
    std::vector<std::span<const Task>> shards;
    const auto shard_of = [&](const Task& task) -> const std::string& {
      return input_.stored(*task.entry).file.path();
    };
    for (auto first = conversion_.tasks.cbegin(); first != conversion_.tasks.cend();
         first += std::ssize(shards.back())) {
      shards.emplace_back(first, std::find_if(first, conversion_.tasks.cend(),
                                              [&](const Task& task) { return shard_of(task) != shard_of(*first); }));
    }
    std::map<std::string, std::string> index;
    for (size_t i = 0; i < shards.size(); ++i) {
      const std::string name = files::shard_name(i, shards.size());
      write_file(output.add(name, permissions), shards[i], progress);
      for (const Task& task : shards[i]) {
        for (const files::PlannedTensor& tensor : task.outputs) {
          if (!index.emplace(tensor.name, name).second)
            fail(KL_INVALID, "the output would have two tensors named \"{}\"", tensor.name);
        }
      }
    }
    uint64_t total = 0;
    for (const auto& [name, outcome] : outcomes_) total += outcome.bytes;
    if (shards.size() > 1)
      output.add(formatted("model{}", files::kIndexSuffix), permissions).write(0, files::index_text(index, total));
    output.commit();
    for (const std::string_view name : files::kQuantizationFiles) {
      if (const std::string path = path_in(options_.output, name); files::is_taken(path))
        tell(formatted("warning: {} describes the model that was replaced; remove it", path));
    }
  }

  void copy_other_files(files::OutputFolder& output) {
    std::set<std::string_view> shards;
    for (const files::MappedFile& shard : input_.file.shards) shards.insert(shard.path());
    for (const std::string& name : files::names_in(input_.file.path)) {
      const std::string path = path_in(input_.file.path, name);
      const bool is_rewritten =
          name == files::kConfigName || files::has_suffix(name, files::kIndexSuffix) || shards.contains(path);
      if (name.starts_with('.') || is_rewritten) continue;
      if (!is_copied(path, name)) {
        not_copied_.push_back(name);
        continue;
      }
      const files::MappedFile file(path);
      if (file.text().starts_with("version https://git-lfs"))
        tell(formatted("warning: {} is a Git LFS pointer; run git lfs pull", path));
      files::OutputFile& copy = output.add(name, files::kEveryPermission);
      copy.limit_permissions(files::permissions_from(path));
      copy.write(0, file.bytes());
      copied_.push_back(name);
    }
  }

  const Options& options_;
  const files::Checkpoint& input_;
  Conversion conversion_;
  std::map<std::string, Outcome> outcomes_;
  Losses losses_;
  std::vector<std::string> copied_;
  std::vector<std::string> not_copied_;
  uint64_t output_bytes_ = 0;
};

}  // namespace

Container container_for(const Options& options, const files::Checkpoint& input) {
  const std::string output = lower_case(options.output);
  const std::string& kind = input.file.kind;
  if (output.ends_with(".npy")) return Container::kNpy;
  if (output.ends_with(".safetensors")) return Container::kSafetensors;
  if (kind == "gguf") return Container::kGguf;
  if (output.ends_with(".gguf")) {
    fail(KL_INVALID, "{}: a GGUF file is made only from another; llama.cpp's convert_hf_to_gguf.py makes the first",
         options.output);
  }
  if (kind != "folder" || !options.tensor.empty()) return Container::kSafetensors;
  if (!input.config.file)
    input.file.refuse("it has no config.json, so it makes no model's folder; write a .safetensors file");
  return Container::kFolder;
}

int64_t most_bytes_beside_tensors(const files::Checkpoint& input, Container container) {
  // A quantized tensor has up to four records, here and in a folder's index.
  constexpr int64_t kRecordBytes = 160;
  int64_t bytes = 0;
  if (container == Container::kGguf) {
    for (const files::GgufValue& value : input.file.gguf_metadata)
      bytes += std::ssize(value.key) + std::ssize(value.bytes) + 12;
    for (const auto& [name, entry] : input.entries) bytes += std::ssize(name) + 24 + 8 * std::ssize(entry.shape);
    return bytes + 128 + files::gguf_alignment(input.file);
  }
  for (const auto& [key, value] : input.file.metadata) bytes += 6 * (std::ssize(key) + std::ssize(value) + 1);
  for (const auto& [name, entry] : input.entries)
    bytes += (entry.shape.size() < 2 ? 2 : 8) * (kRecordBytes + std::ssize(name));
  if (container != Container::kFolder) return bytes + kRecordBytes;
  for (const std::string& name : files::names_in(input.file.path)) {
    const std::string path = path_in(input.file.path, name);
    // The config is written anew, perhaps with more spaces.
    if (is_copied(path, name)) bytes += system::status_of(path).size * (name == files::kConfigName ? 3 : 1);
  }
  return bytes + kRecordBytes * (1 + std::ssize(input.file.shards));
}

Task keep(const files::Checkpoint& input, const files::Entry& entry, const std::string& reason) {
  const files::StoredTensor& tensor = input.stored(entry);
  const auto copy = [&](files::TensorWriter& writer) {
    writer.append(entry.name, tensor.bytes);
    return 0.0;
  };
  return {&entry, input.type_name(entry), {{entry.name, tensor.type, tensor.shape}}, copy, reason};
}

void convert(const Options& options, const files::Checkpoint& input, Conversion conversion) {
  Converter converter(options, input, std::move(conversion));
  converter.write();
  converter.print();
}

files::Checkpoint open_checkpoint(const std::string& path) {
  files::Checkpoint checkpoint(path);
  for (const std::string& warning : checkpoint.warnings) tell(formatted("warning: {}: {}", path, warning));
  return checkpoint;
}

}  // namespace kernlet::cli
