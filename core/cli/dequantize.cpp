#include "core/cli/arrays.hpp"
#include "core/cli/layers.hpp"
#include "core/cli/output.hpp"
#include "core/files/conventions/conventions.hpp"

namespace kernlet::cli {
namespace {

class Dequantizer {
 public:
  explicit Dequantizer(const Options& options)
      : options_(options), input_(open_checkpoint(options.input)), container_(container_for(options, input_)) {}

  void run() {
    Conversion conversion{container_};
    const bool has_none =
        std::ranges::none_of(input_.entries, [](const auto& named) { return named.second.is_quantized(); });
    if (options_.tensor.empty()) refuse_unknown_layers();
    if (!options_.tensor.empty() || container_ == Container::kNpy || has_none) {
      conversion.tasks.push_back(task_for(input_.find_quantized(options_.tensor)));
    } else {
      for (const auto& [name, entry] : input_.entries) {
        if (name.substr(name.rfind('.') + 1) == "scaled_fp8")
          continue;  // It would have ComfyUI take the output for FP8.
        conversion.tasks.push_back(entry.is_quantized() ? task_for(entry) : keep(input_, entry, "not quantized"));
      }
    }
    conversion.file_type =
        files::gguf_type_named(files::type_of(options_.dtype != 0 ? options_.dtype : KL_F32))->file_type;
    if (const auto& config = input_.config.file; config && container_ == Container::kFolder) {
      conversion.config = files::without_quantization(*config, options_.dtype);
    }
    context_ = create_context(options_.context);
    convert(options_, input_, std::move(conversion));
  }

 private:
  // The output would pass for a plain model.
  void refuse_unknown_layers() const {
    input_.refuse_sparse();
    const std::string& method = input_.config.quantization.method;
    const auto refuse = [&](const files::Entry& entry) {
      input_.stored(entry).file.refuse("tensor \"{}\" is {}, in a layout that kernlet does not read{}", entry.name,
                                       input_.type_name(entry),
                                       method.empty() ? "" : formatted("; the config's method is \"{}\"", method));
    };
    if (const auto foreign = files::find_foreign(input_)) refuse(*foreign->codes);
    for (const auto& [name, entry] : input_.entries) {
      if (entry.is_quantized()) continue;
      const files::StoredTensor& stored = input_.stored(entry);
      if (method == "awq" && name.ends_with(".scales"))
        stored.file.refuse("tensor \"{}\" scales an activation, which a plain model would not do", name);
      const bool is_plain = stored.type == "F64" || files::float_dtype(stored.type) != 0;
      if (container_ == Container::kFolder && !is_plain && entry.shape.size() >= 2 && matches("*weight*", name))
        refuse(entry);
    }
  }

  Task task_for(const files::Entry& entry) {
    input_.require_decodable(entry);
    const int32_t dtype = options_.dtype != 0 ? options_.dtype : entry.dtype;
    // npy has no bf16. f32 holds each of its values exactly.
    const int32_t stored_dtype = container_ == Container::kNpy && dtype == KL_BF16 ? KL_F32 : dtype;
    const bool transposes = is_stored_transposed(input_, entry, container_);
    const Shape shape = transposes ? transposed(entry.shape) : entry.shape;
    const bool is_stack = container_ == Container::kFolder && !stack_of(entry).empty();
    const std::string name = is_stack ? stack_of(entry) : entry.name;
    const auto decode = [=, this, &entry](files::TensorWriter& writer) {
      const files::LoadedQuantized q = input_.load(entry);
      HostArray whole(dtype, transposes ? shape : Shape{0});
      ErrorSum error;
      int64_t not_finite = 0;
      for_each_decoded(context_.get(), q.view, [&](int64_t first, std::span<const float> exact) {
        HostArray part = round_to(dtype, entry, first, exact, error);
        not_finite += std::ranges::count_if(exact, [](float value) { return !is_finite(value); });
        if (stored_dtype != dtype) part = converted(part.tensor(), stored_dtype);
        if (transposes) transpose_into(part.bytes, first, entry.shape, whole);
        if (!transposes) writer.append(name, part.bytes);
      });
      writer.append(name, whole.bytes);
      if (not_finite > 0)
        tell(formatted("warning: {} values of tensor \"{}\" are stored as NaN or infinity", not_finite, entry.name));
      return error.relative();
    };
    return {&entry, dtype_name(stored_dtype),      {{name, files::type_of(stored_dtype), shape}}, decode,
            "",     transposes ? "transposed" : ""};
  }

  [[nodiscard]] HostArray round_to(int32_t dtype, const files::Entry& entry, int64_t first,
                                   std::span<const float> exact, ErrorSum& error) const {
    HostArray part(dtype, {std::ssize(exact)});
    with_float_type(dtype, [&]<class T>(T) {
      T* rounded = reinterpret_cast<T*>(part.bytes.data());
      for (int64_t i = 0; i < std::ssize(exact); ++i) {
        rounded[i] = T::from(exact[i]);
        const float value = rounded[i].widen();
        if (is_finite(exact[i]) && !is_finite(value)) {
          input_.stored(entry).file.refuse("element {} of tensor \"{}\" is too large for {}; pass --dtype f32",
                                           first + i, entry.name, dtype_name(dtype));
        }
        error.add(value, exact[i]);
      }
    });
    return part;
  }

  const Options& options_;
  files::Checkpoint input_;
  Container container_;
  kl::Context context_ = kl::Context::adopt(nullptr);  // Made once the request has passed its checks.
};

}  // namespace

int dequantize(const Options& options) {
  Dequantizer(options).run();
  return 0;
}

}  // namespace kernlet::cli
