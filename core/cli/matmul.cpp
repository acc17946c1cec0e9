#include <cstring>

#include "core/cli/arrays.hpp"
#include "core/cli/conversion.hpp"
#include "core/cli/output.hpp"
#include "core/cli/products.hpp"
#include "core/files/npy.hpp"

namespace kernlet::cli {
namespace {

HostArray read_input(const Options& options, const files::Entry& weights) {
  const files::TensorFile file = read_one_tensor(options.input);
  const auto& [name, stored] = *file.tensors.begin();
  if (stored.shape.empty() || stored.shape.size() > KL_MAX_RANK || stored.shape.back() != weights.shape[1]) {
    file.refuse("it has shape {}; expected [..., {}], since \"{}\" has shape {}", shape_text(stored.shape),
                weights.shape[1], weights.name, shape_text(weights.shape));
  }
  if (stored.type != "F64") {
    if (files::float_dtype(stored.type) == 0) {
      file.refuse("it holds {}; expected floating-point numbers", lower_case(stored.type));
    }
    const files::PlainTensor values(name, stored);
    return converted(values.view(), options.dtype != 0 ? options.dtype : values.view().dtype);
  }
  if (options.dtype == 0) {
    file.refuse("it holds f64, which kernlet does not multiply; pass --dtype f32 to round it");
  }
  HostArray rounded(options.dtype, stored.shape);
  for (int64_t i = 0, count = rounded.count(); i < count; ++i) {
    double value = 0;
    std::memcpy(&value, &stored.bytes[i * sizeof(value)], sizeof(value));
    rounded.set(i, static_cast<float>(value));
  }
  return rounded;
}

void mention_unused_bias(const files::Checkpoint& checkpoint, std::string name) {
  constexpr std::string_view kWeight = "weight";
  if (!name.ends_with(kWeight)) return;
  name.replace(name.size() - kWeight.size(), kWeight.size(), "bias");
  if (checkpoint.entries.contains(name))
    tell(formatted("note: the layer's bias was not added; --bias {} adds it", name));
}

}  // namespace

int matmul(const Options& options) {
  const files::Checkpoint checkpoint = open_checkpoint(options.weights);
  const files::Entry& entry = checkpoint.find_quantized(options.tensor);
  if (entry.shape.size() != 2) {
    checkpoint.file.refuse("tensor \"{}\" has shape {}; expected a matrix", entry.name, shape_text(entry.shape));
  }
  const files::LoadedQuantized weights = checkpoint.load(entry);
  const HostArray input = read_input(options, entry);
  auto settings = sized<kl_matmul_options>();
  std::optional<files::PlainTensor> bias;
  if (!options.bias.empty()) settings.bias = bias.emplace(options.bias, checkpoint.find_plain(options.bias)).view();
  files::OutputFile output(options.output, options.force);

  Shape shape = input.shape;
  shape.back() = entry.shape[0];
  if (!checked_size(shape, 4)) {
    fail(KL_INVALID, "the product would have shape {}, which is too large", shape_text(shape));
  }
  const HostArray product(input.dtype == KL_F16 ? KL_F16 : KL_F32, shape);
  const kl::Context context = create_context(options.context);
  const kl_tensor x = input.tensor();
  const kl_tensor y = product.tensor();
  kl::check(kl_matmul(context.get(), &x, &weights.view, &y, &settings, nullptr));
  files::write_npy(output, product);

  if (!bias) mention_unused_bias(checkpoint, entry.name);
  if (first_not_finite(y)) {
    tell(formatted("warning: the product holds NaN or infinity, since an operand does or a value is too large for {}",
                   dtype_name(input.dtype)));
  }
  print_product(options, context.get(), product);
  return 0;
}

}  // namespace kernlet::cli
