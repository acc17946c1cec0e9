#include <fnmatch.h>

#include "core/check/compare.hpp"
#include "core/cli/conversion.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {
namespace {

// Matrices that transformers does not quantize, by the names that models give them.
constexpr std::pair<const char*, const char*> kKeptByName[] = {{"*embed*", "an embedding"},
                                                               {"*wte.weight", "an embedding"},
                                                               {"*wpe.weight", "an embedding"},
                                                               {"shared.weight", "an embedding"},
                                                               {"*lm_head*", "the head"},
                                                               {"*norm*", "a norm"},
                                                               {"*bias", "a bias"},
                                                               {"*_bias.weight", "a bias"}};

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, name); });
}

// Empty if the tensor is to be quantized.
std::string reason_to_keep(const Options& options, const std::string& name, const files::StoredTensor& tensor) {
  if (matches_any(options.exclude, name)) return "excluded";
  if (files::float_dtype(tensor.type) == 0) return formatted("{} is not f32, f16 or bf16", lower_case(tensor.type));
  if (matches_any(options.include, name)) return "";
  if (tensor.shape.size() != 2) return "not a matrix";
  for (const auto& [pattern, reason] : kKeptByName) {
    if (matches(pattern, name)) return reason;
  }
  return "";
}

void check_request(const Options& options, const Checkpoint& input) {
  const files::MappedFile& file = input.file.file;
  if (options.output.ends_with(".npy")) {
    fail(KL_INVALID, "{}: npy cannot hold a quantized tensor; write a .safetensors file", options.output);
  }
  if (!input.quantized.empty()) {
    file.refuse("it is quantized already, as tensor \"{}\" is", input.quantized.begin()->first);
  }
  for (const auto* patterns : {&options.include, &options.exclude}) {
    for (const std::string& pattern : *patterns) {
      if (std::ranges::none_of(input.dense, [&](const auto& entry) { return matches(pattern, entry.first); })) {
        file.refuse("no tensor matches \"{}\"; a pattern must match the whole name, as '*embed*' does", pattern);
      }
    }
  }
  if (input.dense.empty()) file.refuse("it has no tensors");
  const auto is_kept = [&](const auto& entry) { return !reason_to_keep(options, entry.first, entry.second).empty(); };
  if (std::ranges::all_of(input.dense, is_kept)) {
    const auto& [name, tensor] =
        *std::ranges::max_element(input.dense, {}, [](const auto& entry) { return entry.second.bytes.size(); });
    file.refuse("it has nothing to quantize; its largest tensor, \"{}\", is kept ({}){}", name,
                reason_to_keep(options, name, tensor),
                files::float_dtype(tensor.type) != 0 ? ". --include takes a tensor all the same" : "");
  }
}

}  // namespace

int quantize(const Options& options) {
  const Checkpoint input(options.input);
  check_request(options, input);
  files::OutputFile output(options.output, options.force);
  const ContextHandle context = create_context(options.context);
  const std::string& format_name = options.encoding.format;

  std::vector<files::PlannedTensor> plan;
  for (const auto& [name, tensor] : input.dense) {
    if (reason_to_keep(options, name, tensor).empty()) {
      const kl_quantized layout = describe_quantized(files::FloatTensor(input.file, name).view(), options.encoding);
      std::ranges::copy(files::plan_quantized(name, layout, format_name), std::back_inserter(plan));
    } else {
      plan.push_back({name, tensor.type, tensor.shape});
    }
  }
  files::SafetensorsWriter writer(output, plan, input.file.metadata);

  const auto convert = [&](const std::string& name, const files::StoredTensor& tensor) -> Outcome {
    const files::FloatTensor values(input.file, name);
    try {
      const HostQuantized q = quantize_on_host(context.get(), values.view(), options.encoding);
      const HostArray decoded = dequantize_on_host(context.get(), q.view(), values.view().dtype);
      const double error = check::relative_error(decoded.tensor(), values.view());
      files::write_quantized(writer, name, q, format_name);
      return {name, tensor.shape, format_name, tensor.bytes.size(), stored_bytes(q.description), error};
    } catch (const Error& error) {
      if (error.status() != KL_BAD_DATA) throw;
      input.file.file.refuse("tensor \"{}\": {}", name, error.what());
    }
  };
  std::vector<Outcome> outcomes;
  {
    ProgressBar progress(input.file.file.bytes().size());
    for (const auto& [name, tensor] : input.dense) {
      const std::string reason = reason_to_keep(options, name, tensor);
      outcomes.push_back(reason.empty() ? convert(name, tensor) : keep(writer, name, tensor, reason));
      progress.advance(tensor.bytes.size());
    }
  }
  print_outcomes(options, input, outcomes, writer.finish());
  return 0;
}

}  // namespace kernlet::cli
