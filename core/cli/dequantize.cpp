#include "core/cli/arrays.hpp"
#include "core/cli/conversion.hpp"
#include "core/cli/output.hpp"
#include "core/files/npy.hpp"

namespace kernlet::cli {
namespace {

Outcome outcome_of(const Checkpoint& input, const files::QuantizedEntry& entry, const HostArray& decoded) {
  return {entry.name, entry.shape, dtype_name(decoded.dtype), input.stored_bytes(entry), decoded.bytes.size()};
}

int32_t dtype_for(const Options& options, const files::QuantizedEntry& entry) {
  return options.dtype != 0 ? options.dtype : entry.dtype;
}

HostArray decode(kl_context* context, const Checkpoint& input, const files::QuantizedEntry& entry, int32_t dtype) {
  HostArray decoded = dequantize_on_host(context, files::load_quantized(input.file, entry).view(), dtype);
  if (const auto index = first_not_finite(decoded.tensor())) {
    input.file.file.refuse("element {} of tensor \"{}\" is too large for {}; pass --dtype f32", *index, entry.name,
                           dtype_name(dtype));
  }
  return decoded;
}

void to_npy(const Options& options, const Checkpoint& input) {
  const files::QuantizedEntry& entry = input.find_quantized(options.tensor);
  files::OutputFile output(options.output, options.force);
  const HostArray decoded =
      for_npy(decode(create_context(options.context).get(), input, entry, dtype_for(options, entry)));
  print_outcomes(options, input, {outcome_of(input, entry, decoded)}, files::write_npy(output, decoded));
}

void to_safetensors(const Options& options, Checkpoint& input) {
  if (!options.tensor.empty() || input.quantized.empty()) {
    const files::QuantizedEntry only = input.find_quantized(options.tensor);
    input.quantized = {{only.name, only}};
    input.dense.clear();
  }
  files::OutputFile output(options.output, options.force);
  const ContextHandle context = create_context(options.context);
  std::vector<files::PlannedTensor> plan;
  plan.reserve(input.dense.size() + input.quantized.size());
  for (const auto& [name, tensor] : input.dense) plan.push_back({name, tensor.type, tensor.shape});
  for (const auto& [name, entry] : input.quantized) {
    plan.push_back({name, files::float_type(dtype_for(options, entry)), entry.shape});
  }
  files::SafetensorsWriter writer(output, plan, input.file.metadata);

  std::vector<Outcome> outcomes;
  {
    ProgressBar progress(input.quantized.size());
    for (const auto& [name, entry] : input.quantized) {
      const HostArray decoded = decode(context.get(), input, entry, dtype_for(options, entry));
      writer.write(name, decoded.bytes);
      outcomes.push_back(outcome_of(input, entry, decoded));
      progress.advance(1);
    }
  }
  for (const auto& [name, tensor] : input.dense) {
    outcomes.push_back(keep(writer, name, tensor, "not in a 4-bit format"));
  }
  print_outcomes(options, input, outcomes, writer.finish());
}

}  // namespace

int dequantize(const Options& options) {
  Checkpoint input(options.input);
  if (options.output.ends_with(".npy")) {
    to_npy(options, input);
  } else {
    to_safetensors(options, input);
  }
  return 0;
}

}  // namespace kernlet::cli
