#include <set>

#include "core/cli/arrays.hpp"
#include "core/cli/calibration.hpp"
#include "core/cli/fitting.hpp"
#include "core/cli/mixes.hpp"
#include "core/cli/roles.hpp"
#include "core/cli/selection.hpp"
#include "core/cli/skip_list.hpp"
#include "core/files/conventions/conventions.hpp"

namespace kernlet::cli {
namespace {

// For rows that are not whole blocks of 256, as llama.cpp does.
constexpr std::pair<std::string_view, const char*> kSubstitutes[] = {
    {"q2_k", "q4_0"}, {"q3_k", "q4_0"},      {"q4_k", "q5_0"},    {"q5_k", "q5_1"},
    {"q6_k", "q8_0"}, {"iq3_xxs", "iq4_nl"}, {"iq3_s", "iq4_nl"}, {"iq4_xs", "iq4_nl"}};

constexpr std::string_view kOfBitsandbytes[] = {"nf4", "fp4", "int8"};
constexpr std::string_view kOfCompressedTensors[] = {"int4_grouped", "int8_grouped", "fp8_e4m3", "mxfp4"};

enum class Method : uint8_t { kBitsandbytes, kCompressedTensors, kKernlet };  // The quant_method of a folder.

std::string listed(std::span<const std::string_view> names) { return join({names.begin(), names.end()}, ", "); }

class Quantizer {
 public:
  explicit Quantizer(const Options& options)
      : options_(options),
        input_(open_checkpoint(options.input)),
        container_(container_for(options, input_)),
        method_(first_method()),
        selection_(options, input_, container_) {}

  void run() {
    check_request();
    Conversion conversion{.container = container_, .tells_losses = true};
    std::vector<Task>& tasks = conversion.tasks;
    if (container_ == Container::kGguf && !is_fitted()) mix_.emplace(input_, options_.encoding.format, has_data());
    for (const auto& [name, entry] : input_.entries) tasks.push_back(task_for(entry));
    if (container_ == Container::kFolder) settle_experts(tasks);
    const auto first = std::ranges::find(tasks, "", &Task::kept_because);
    if (first == tasks.end()) selection_.refuse_as_all_are_kept(tasks);
    if (!options_.imatrix.empty()) importance_ = importance_from(options_.imatrix, sources_of(tasks));
    context_ = create_context(options_.context);
    if (!options_.calibration.empty()) calibration_.emplace(options_, input_, context_.get());
    const Encoding main = is_fitted() ? fit(tasks) : options_.encoding;
    if (container_ == Container::kGguf)
      conversion.file_type = mix_ ? mix_->file_type() : files::gguf_type_of_format(main.format)->file_type;
    if (const auto& config = input_.config.file; config && container_ == Container::kFolder)
      conversion.config = config_for(*config, tasks, *first->entry, main);
    if (calibration_)
      conversion.prepare = [this, &own = *calibration_, all = sources_of(tasks)] { return calibrate(own, all); };

    std::vector<std::string> warnings = selection_.large_shares_kept(tasks);
    if (method_ == Method::kKernlet) {
      warnings.emplace_back(
          is_fitted()
              ? "note: only kernlet.transformers.from_pretrained loads a folder of mixed formats"
              : "note: kernlet.transformers.from_pretrained loads these quantized experts, and transformers with "
                "bitsandbytes does not; for that, pass --exclude '*.experts.*'");
    }
    convert(options_, input_, std::move(conversion));
    if (calibration_) calibration_->finish();
    for (const std::string& warning : warnings) tell(warning);
  }

 private:
  [[nodiscard]] bool is_fitted() const { return options_.encoding.format.empty(); }
  [[nodiscard]] bool has_data() const { return !options_.imatrix.empty() || !options_.calibration.empty(); }

  [[nodiscard]] Method first_method() const {
    if (container_ != Container::kFolder) return Method::kBitsandbytes;
    if (is_fitted()) return Method::kKernlet;
    return std::ranges::count(kOfCompressedTensors, options_.encoding.format) > 0 ? Method::kCompressedTensors
                                                                                  : Method::kBitsandbytes;
  }

  [[nodiscard]] Source source_of(const files::Entry& entry) const {
    return {input_, entry, is_stored_transposed(input_, entry, container_)};
  }
  [[nodiscard]] std::vector<Source> sources_of(const std::vector<Task>& tasks) const {
    std::vector<Source> sources;
    for (const Task& task : tasks) {
      if (task.kept_because.empty()) sources.push_back(source_of(*task.entry));
    }
    return sources;
  }

  void check_format() const {
    const std::string& format = options_.encoding.format;
    const std::string& output = options_.output;
    if (std::ranges::count(names_of_mixes(), format) > 0) {
      if (container_ == Container::kGguf) return;
      fail(KL_INVALID, "{}: {} is a mix of types for a GGUF model; choose one format, or quantize a GGUF file", output,
           format);
    }
    if (container_ == Container::kGguf && files::gguf_type_of_format(format) == nullptr) {
      fail(KL_INVALID, "{}: GGUF cannot hold {}; choose one of its types, such as q4_k, or write a .safetensors file",
           output, format);
    }
    if (container_ == Container::kFolder && method_ == Method::kBitsandbytes &&
        std::ranges::count(kOfBitsandbytes, format) == 0) {
      fail(KL_INVALID, "{}: a folder for transformers holds {}, {}; for {}, write a .safetensors file", output,
           listed(kOfBitsandbytes), listed(kOfCompressedTensors), format);
    }
    if (has_data() && !format_named(format).has_search)
      fail(KL_INVALID, "{} has no search for its scales, so it cannot use --imatrix or --calibration", format);
  }

  void check_request() const {
    const std::string& output = options_.output;
    if (container_ == Container::kNpy)
      fail(KL_INVALID, "{}: npy cannot hold a quantized tensor; write a .safetensors file", output);
    input_.refuse_sparse();
    for (const auto& [name, entry] : input_.entries) {
      if (entry.is_quantized())
        input_.file.refuse("it is quantized already: tensor \"{}\" is {}", name, entry.encoding.format);
    }
    if (const auto foreign = files::find_foreign(input_)) {
      input_.file.refuse("it is quantized already: tensor \"{}\" is {}, with the scales \"{}\"", foreign->codes->name,
                         input_.type_name(*foreign->codes), foreign->scales);
    }
    if (input_.file.kind == "folder" && input_.config.quantization.present) {
      input_.file.refuse("it is quantized already: its config says so, with the method \"{}\"",
                         input_.config.quantization.method);
    }
    if (!is_fitted()) check_format();
    selection_.check_patterns();
    if (input_.entries.empty()) input_.file.refuse("it has no tensors");
  }

  // transformers joins a layer's experts, so either all of their matrices are quantized or none is.
  void settle_experts(std::vector<Task>& tasks) {
    std::set<std::string> kept;
    for (const Task& task : tasks) {
      if (!task.kept_because.empty() && task.entry->shape.size() >= 2) kept.insert(experts_of(task.entry->name));
    }
    kept.erase("");
    for (Task& task : tasks) {
      if (task.kept_because.empty() && kept.contains(experts_of(task.entry->name)))
        task = keep(input_, *task.entry, "another matrix of its layer's experts is kept");
    }
    const auto is_quantized_expert = [](const Task& task) {
      return task.kept_because.empty() && !experts_of(task.entry->name).empty();
    };
    if (method_ != Method::kBitsandbytes || std::ranges::none_of(tasks, is_quantized_expert)) return;
    // Under bitsandbytes' method transformers would not fail, but make new experts at random.
    method_ = Method::kKernlet;
    for (Task& task : tasks) {
      if (task.kept_because.empty()) task = quantizing(*task.entry, options_.encoding);
    }
  }

  [[nodiscard]] std::string config_for(const files::MappedFile& config, const std::vector<Task>& tasks,
                                       const files::Entry& first, const Encoding& main) const {
    const int32_t dtype = files::float_dtype(input_.stored(first).type);
    if (method_ == Method::kKernlet) return files::with_kernlet(config, main);
    const auto skipped = modules_to_skip(input_, selection_.architecture(), tasks);
    if (method_ == Method::kBitsandbytes) return files::with_bitsandbytes(config, options_.encoding, dtype, skipped);
    return files::with_compressed_tensors(
        config, describe_quantized(host_tensor(nullptr, dtype, first.shape), options_.encoding), skipped);
  }

  // Empty if compressed-tensors can hold the matrix.
  static std::string misfit_in_compressed_tensors(const kl_quantized& layout, bool transposes) {
    if (transposes || layout.view.rank != 2) return "compressed-tensors holds only the weights of nn.Linear";
    if (layout.block_rows > 1 || layout.block_size == KL_BLOCK_WHOLE || layout.view.shape[1] % layout.block_size == 0)
      return "";
    return formatted("rows of {} are not whole groups of {}", layout.view.shape[1], layout.block_size);
  }

  // Until `fit` has chosen, a tensor gets the encoding that takes the most rows.
  Task task_for(const files::Entry& entry) {
    if (const std::string reason = selection_.reason_to_keep(entry); !reason.empty())
      return keep(input_, entry, reason);
    if (is_fitted()) return quantizing(entry, encodings_to_fit(container_).back());
    if (!mix_) return quantizing(entry, options_.encoding);
    const Role role = role_of(entry.name);
    const bool is_asked_for = (role == Role::kEmbedding || role == Role::kHead) && selection_.is_included(entry);
    return quantizing(entry, {is_asked_for ? mix_->main_format() : mix_->format_of(entry.name)});
  }

  // Gives the encoding of the most bytes.
  Encoding fit(std::vector<Task>& tasks) {
    const std::vector<Source> sources = sources_of(tasks);
    Fitting fitting(options_, sources, container_);
    fitting.measure(context_.get(), importance_, calibration_ ? calibration_->sensitivity_of(sources) : Importance());
    const std::map<std::string, Encoding> chosen = fitting.choose();
    std::map<std::string, uint64_t> bytes;
    for (Task& task : tasks) {
      if (!task.kept_because.empty()) continue;
      const Encoding& encoding = chosen.at(task.entry->name);
      task = quantizing(*task.entry, encoding);
      bytes[encoding.format] += stored_bytes(source_of(*task.entry).layout(encoding));
    }
    return {std::ranges::max_element(bytes, {}, [](const auto& each) { return each.second; })->first};
  }

  Json calibrate(Calibration& calibration, const std::vector<Source>& sources) {
    for (const Source& source : sources) {
      Planned& planned = planned_.at(source.entry.name);
      planned.number = calibration.add(source, planned.encoding);
    }
    return calibration.run();
  }

  Task quantizing(const files::Entry& entry, Encoding encoding) {
    const Source source = source_of(entry);
    const bool transposes = source.transposes;
    const Shape shape = source.shape();
    const int64_t columns = source.columns();
    const auto misfit = [&](const Encoding& each) {
      const int64_t multiple = format_named(each.format).column_multiple;
      return columns % multiple == 0 ? "" : formatted("rows of {} are not a multiple of {}", columns, multiple);
    };
    const std::string note = transposes ? "transposed" : misfit(encoding);
    for (const auto& [format, substitute] : kSubstitutes) {
      if (encoding.format == format && !misfit(encoding).empty()) encoding = {substitute};
    }
    if (!misfit(encoding).empty()) return keep(input_, entry, misfit(encoding));
    if (shape.size() > 2 && encoding.block_rows > 1 && shape.end()[-2] % encoding.block_rows != 0) {
      return keep(input_, entry, formatted("its matrices are not whole blocks of {} rows", encoding.block_rows));
    }

    // compressed-tensors loads the scales of integers in the model's type.
    if (method_ == Method::kCompressedTensors && encoding.format.starts_with("int"))
      encoding.scale_dtype = source.dtype();
    const kl_quantized layout = source.layout(encoding);
    std::vector<files::StoredForm> form;
    if (container_ == Container::kGguf) {
      form.push_back({{entry.name, files::gguf_type_of_format(encoding.format)->name, shape}, KL_PART_CODES});
    } else if (method_ == Method::kCompressedTensors) {
      if (const std::string reason = misfit_in_compressed_tensors(layout, transposes); !reason.empty())
        return keep(input_, entry, reason);
      form = files::compressed_tensors_form(entry.name, layout);
    } else if (method_ == Method::kKernlet) {
      // Under bitsandbytes' keys int8 codes have the weight's shape, so transformers alone would load them as values.
      const std::string name = stack_of(entry).empty() ? entry.name : stack_of(entry) + ".weight";
      form = (encoding.format == "int8" ? files::native_form : files::safetensors_form)(name, layout, encoding.format);
    } else {
      form = files::safetensors_form(entry.name, layout, encoding.format);
    }
    Task task{&entry, encoding.format, {}, {}, "", note};
    for (const files::StoredForm& each : form) task.outputs.push_back(each.plan);
    planned_[entry.name] = {encoding};
    task.run = [this, source, form](files::TensorWriter& writer) {
      double error = 0;
      source.read([&](const kl_tensor& values) {
        const HostQuantized q = encode(source, values);
        error = relative_error_of(reference_.get(), q.view(), values);
        for (const files::StoredForm& each : form) {
          if (each.role >= 0) writer.append(each.plan.name, q.parts[each.role]);
          if (each.role < 0) writer.append(each.plan.name, each.make(q));
        }
      });
      return error;
    };
    return task;
  }

  [[nodiscard]] HostQuantized encode(const Source& source, const kl_tensor& values) const {
    const auto& [encoding, number] = planned_.at(source.entry.name);
    if (calibration_) return calibration_->result(number, source.layout(encoding));
    if (options_.no_search) return quantize_on_host(context_.get(), values, encoding);
    const auto found = importance_.find(source.entry.name);
    return search_on_host(
        context_.get(), values, encoding,
        found != importance_.end() ? tempered(found->second, source.columns()) : std::vector<float>());
  }

  struct Planned {
    Encoding encoding;
    size_t number = 0;  // Calibration's.
  };

  const Options& options_;
  files::Checkpoint input_;
  Container container_;
  Method method_;
  Selection selection_;
  std::optional<Mix> mix_;
  Importance importance_;
  std::map<std::string, Planned> planned_;
  std::optional<Calibration> calibration_;
  kl::Context reference_ = cpu_context();
  kl::Context context_ = kl::Context::adopt(nullptr);  // Made once the request has passed its checks.
};

}  // namespace

int quantize(const Options& options) {
  Quantizer(options).run();
  return 0;
}

}  // namespace kernlet::cli
