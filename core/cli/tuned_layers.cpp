#include "core/cli/tuned_layers.hpp"

#include "core/cli/layers.hpp"
#include "core/cli/output.hpp"
#include "core/client/format_info.hpp"
#include "core/files/conventions/conventions.hpp"

namespace kernlet::cli {
namespace {

using check::TunedLayer;

class LayerList {
 public:
  explicit LayerList(const Options& options) : dtype_(options.dtype) {}

  // `plain_dtype` is that of weights which are not quantized.
  void add(const Shape& shape, const Encoding& encoding, int32_t plain_dtype = 0) {
    if (encoding.format == check::kDenseName && plain_dtype == 0) {
      for (const int32_t dtype : {KL_BF16, KL_F16, KL_F32}) {
        if (dtype_ != 0 ? dtype == dtype_ : dtype != KL_F32) add_new({shape, encoding, {{dtype, dtype}}});
      }
    } else {
      add_new({shape, encoding, types_for(encoding, plain_dtype)});
    }
  }

  std::vector<TunedLayer> all;

 private:
  void add_new(const TunedLayer& layer) {
    const auto is_same = [&](const TunedLayer& other) {
      return other.text() == layer.text() && other.types == layer.types;
    };
    if (element_count(layer.shape) > 0 && std::ranges::none_of(all, is_same)) all.push_back(layer);
  }

  // llama.cpp multiplies GGUF's formats by bf16, into either type. Other programs keep to one type of 16 bits.
  [[nodiscard]] std::vector<check::ProductTypes> types_for(const Encoding& encoding, int32_t plain_dtype) const {
    if (plain_dtype != 0) return {{plain_dtype, plain_dtype}, {plain_dtype, KL_F32}};
    const FormatInfo& format = format_named(encoding.format);
    const int32_t x_format = format.id == KL_FORMAT_INT8 ? KL_FORMAT_INT8 : 0;  // As LLM.int8 does.
    if (dtype_ != 0) return {{dtype_, dtype_, x_format}};
    if (format.gguf) return {{KL_BF16, KL_BF16}, {KL_BF16, KL_F32}};
    return {{KL_BF16, KL_BF16, x_format}, {KL_F16, KL_F16, x_format}};
  }

  int32_t dtype_;
};

bool fits_blocks(const Shape& shape, const Encoding& encoding) {
  return encoding.format == check::kDenseName || shape.back() % format_named(encoding.format).column_multiple == 0;
}

// The layers of Llama-3-8B, which Mistral-7B and many others share. llama.cpp joins the last three of q4_k.
void add_common_layers(const Options& options, LayerList& list) {
  const bool has_format = !options.encoding.format.empty();
  std::vector<Shape> shapes = options.shapes;
  if (shapes.empty()) shapes = {{4096, 4096}, {1024, 4096}, {14336, 4096}, {4096, 14336}};
  const std::vector<Encoding> common = {{.format = "nf4"}, {.format = "int4_grouped"}, {.format = "q4_k"}};
  for (const Encoding& encoding : has_format ? std::vector{options.encoding} : common) {
    for (const Shape& shape : shapes) {
      if (has_format || fits_blocks(shape, encoding)) list.add(shape, encoding);
    }
  }
  if (has_format || !options.shapes.empty()) return;
  for (const int64_t rows : {5120, 6144, 28672}) list.add({rows, 4096}, common.back());
}

// A GGUF model without a head of its own multiplies by its embedding.
bool is_multiplied(const files::Checkpoint& model, const Layers& layers, const files::Entry& entry) {
  const bool is_gguf = model.file.kind == "gguf";
  if (is_gguf && entry.name == (model.entries.contains("output.weight") ? "output.weight" : "token_embd.weight"))
    return entry.shape.size() == 2;
  if (entry.sparse) return false;
  if (entry.is_quantized() && entry.shape.size() == 2 && !is_gguf) return !matches("*embed*", entry.name);
  const bool holds_weights = entry.is_quantized() || (files::float_dtype(model.stored(entry).type) != 0 &&
                                                      (entry.shape.size() == 3 || entry.name.ends_with("weight")));
  return holds_weights && layers.reason_not_a_layer(entry).empty();
}

// The ggml backend multiplies neighbours of one type as one taller matrix. Gives 0 for an entry that begins no such
// run.
int64_t joined_rows(const files::Checkpoint& model, const files::Entry& entry) {
  constexpr std::pair<std::string_view, std::string_view> kNeighbours[] = {
      {"attn_q.weight", "attn_k.weight"}, {"attn_k.weight", "attn_v.weight"}, {"ffn_gate.weight", "ffn_up.weight"}};
  int64_t rows = entry.shape[0];
  std::string name = entry.name;
  for (const auto& [first, second] : kNeighbours) {
    if (!name.ends_with(first)) continue;
    const auto next = model.entries.find(name.replace(name.size() - first.size(), first.size(), second));
    if (next == model.entries.end() || model.type_name(next->second) != model.type_name(entry) ||
        next->second.shape.size() != 2 || next->second.shape[1] != entry.shape[1])
      break;
    rows += next->second.shape[0];
  }
  return rows > entry.shape[0] ? rows : 0;
}

void add_model_layers(const Options& options, LayerList& list) {
  const files::Checkpoint model = open_checkpoint(options.input);
  if (const auto foreign = files::find_foreign(model))
    model.file.refuse("tensor \"{}\" is quantized in a layout that kernlet does not read", foreign->codes->name);
  const bool is_gguf = model.file.kind == "gguf";
  const Layers layers(model, is_gguf ? Container::kGguf : Container::kSafetensors);
  const bool is_quantized =
      std::ranges::any_of(model.entries, [](const auto& each) { return each.second.is_quantized(); });
  Encoding of_floats = options.encoding;
  if (of_floats.format.empty() && !is_gguf && !is_quantized) {
    of_floats = {};
    tell(formatted("note: the model is not quantized, so it is tuned as {}; --format names another", of_floats.text()));
  }
  for (const auto& [name, entry] : model.entries) {
    if (!is_multiplied(model, layers, entry)) continue;
    if (entry.is_quantized()) model.require_decodable(entry);
    std::vector<Shape> shapes = {entry.shape};
    if (const int64_t rows = is_gguf && entry.shape.size() == 2 ? joined_rows(model, entry) : 0; rows > 0)
      shapes.push_back({rows, entry.shape[1]});
    for (const Shape& shape : shapes) {
      if (entry.is_quantized()) {
        list.add(shape, entry.encoding);
      } else if (!of_floats.format.empty()) {
        if (fits_blocks(shape, of_floats)) list.add(shape, of_floats);
      } else if (is_gguf && model.stored(entry).type == "BF16") {
        list.add(shape, {.format = check::kDenseName}, KL_BF16);
      }
    }
  }
  if (list.all.empty()) model.file.refuse("it has no layer that kernlet could tune");
}

}  // namespace

std::vector<TunedLayer> layers_to_tune(const Options& options) {
  LayerList list(options);
  if (options.input.empty()) {
    add_common_layers(options, list);
  } else {
    add_model_layers(options, list);
  }
  return list.all;
}

}  // namespace kernlet::cli
