#include "core/cli/calibration.hpp"

#include <cstring>
#include <fstream>

#include "core/base/paths.hpp"
#include "core/base/system.hpp"
#include "core/cli/process.hpp"
#include "core/files/output_file.hpp"

namespace kernlet::cli {
namespace {

constexpr const char* kRequest = "request.json";
constexpr const char* kAnswer = "answer.json";
constexpr std::string_view kFinished = ".quantized";

// The current folder, which may be a model's, is not searched for modules.
constexpr const char* kProgram =
    "import sys, importlib.util as u; sys.path[:] = filter(None, sys.path); "
    "sys.exit(u.find_spec('kernlet') is None or __import__('kernlet._calibrate')._calibrate.main(sys.argv[1]))";

std::string python() {
  const std::string chosen = system::environment("KERNLET_PYTHON");
  return !chosen.empty() ? chosen : (system::kListSeparator == ';' ? "python" : "python3");
}

Json described(const Source& source, const Encoding& encoding) {
  return {{"name", source.entry.name},
          {"shape", source.shape()},
          {"transposes", source.transposes},
          {"encoding",
           {{"format", encoding.format},
            {"block_size", encoding.block_size},
            {"block_rows", encoding.block_rows},
            {"scale_dtype", encoding.scale_dtype == 0 ? Json() : Json(files::torch_name(encoding.scale_dtype))},
            {"nested", encoding.nested},
            {"zero_points", encoding.zero_points}}}};
}

// JSON holds only Unicode, and a path need not be that.
Json bytes_of_path(const std::string& path) { return std::vector<unsigned char>(path.begin(), path.end()); }

void read_whole(const std::string& path, std::span<const std::span<std::byte>> parts) {
  std::ifstream file(path_from(path), std::ios::binary);
  for (const std::span<std::byte> part : parts) file.read(reinterpret_cast<char*>(part.data()), std::ssize(part));
  if (!file || file.peek() != std::ifstream::traits_type::eof()) files::refuse_path(path, "it is missing or damaged");
}

}  // namespace

Calibration::Calibration(const Options& options, const files::Checkpoint& input, kl_context* context)
    : folder_(options.output.substr(0, options.output.find_last_not_of(system::kSlashes) + 1) + ".calibration") {
  if (options.model.empty() && input.file.kind != "gguf" && !(input.file.kind == "folder" && input.config.file))
    input.file.refuse("it is not a whole model, which calibration must run; name the model's folder with --model");
  const files::MappedFile text(options.calibration);
  int32_t device = 0;
  int32_t device_id = 0;
  kl::check(kl_context_device(context, &device, &device_id));
  request_ = {{"input", bytes_of_path(options.input)},
              {"model", bytes_of_path(options.model.empty() ? input.file.path : options.model)},
              {"text", bytes_of_path(text.path())},
              {"tokens", options.calibration_tokens},
              {"gpu", device == KL_CUDA ? Json(device_id) : Json()},
              {"memory_limit", memory_of(context).limit}};
  system::make_private_folder(folder_);
  if (system::status_of(folder_).kind != system::FileKind::kFolder || system::is_writable_by_others(folder_))
    fail(KL_INVALID, "{}: calibration cannot make this folder, or others may write to it", folder_);
}

// It removes only its own files, since the folder may have been there before.
// NOLINTNEXTLINE(bugprone-exception-escape): these paths have been converted before.
Calibration::~Calibration() {
  const std::vector<std::string> names = system::names_in(folder_);
  const bool may_resume =
      !is_finished_ && std::ranges::any_of(names, [](const std::string& name) { return name.ends_with(kFinished); });
  std::error_code ignored;
  for (const std::string& name : names) {
    const bool is_result = name == "job" || name.find(kFinished) != std::string::npos;
    if (name == kRequest || name == kAnswer || name.ends_with(".sensitivity") || (is_result && !may_resume))
      fs::remove(path_from(path_in(folder_, name)), ignored);
  }
  fs::remove(path_from(folder_), ignored);
}

Json Calibration::ask(const char* step, const Json& tensors) const {
  Json request = request_;
  request["step"] = step;
  request["tensors"] = tensors;
  files::OutputFile file(path_in(folder_, kRequest), true);
  file.write(0, request.dump());
  file.commit();
  const fs::path answered = path_from(path_in(folder_, kAnswer));
  std::error_code ignored;
  fs::remove(answered, ignored);
  run_program({python(), "-c", kProgram, folder_});

  Json answer = Json::parse(std::ifstream(answered), nullptr, false);
  if (!answer.is_object()) {
    fail(
        KL_UNSUPPORTED,
        "--calibration needs Python with the packages kernlet, torch and transformers, and {} did not start kernlet's. "
        "Install them, or name another Python in KERNLET_PYTHON. --imatrix needs none",
        python());
  }
  if (answer.contains("error")) fail(KL_BAD_DATA, "{}", answer["error"].get<std::string>());
  return answer;
}

Importance Calibration::sensitivity_of(const std::vector<Source>& sources) const {
  Json tensors = Json::array();
  for (const Source& source : sources) tensors.push_back(described(source, {}));
  const Json answer = ask("sensitivity", tensors);
  Importance all;
  for (const size_t number : answer.at("measured")) {
    const Source& source = sources.at(number);
    std::vector<float>& own = all[source.entry.name];
    own.resize(source.matrices() * source.columns());
    read_whole(path_in(folder_, formatted("{}.sensitivity", number)),
               std::array{std::as_writable_bytes(std::span(own))});
  }
  return all;
}

size_t Calibration::add(const Source& source, const Encoding& encoding) {
  tensors_.push_back(described(source, encoding));
  return tensors_.size() - 1;
}

Json Calibration::run() const { return ask("quantize", tensors_); }

HostQuantized Calibration::result(size_t number, const kl_quantized& layout) const {
  HostQuantized q(layout);
  read_whole(path_in(folder_, formatted("{}{}", number, kFinished)),
             std::vector<std::span<std::byte>>(q.parts.begin(), q.parts.end()));
  return q;
}

}  // namespace kernlet::cli
