// GPTQ and AWQ checkpoints, converted without loss to the grouped formats.
//
// Both store the layer transposed, as K inputs by N outputs, in 32-bit words. GPTQ packs its codes along K and its
// zeros along N, lowest bits first. AWQ packs both along N, in an order of its own.
#include <cstring>

#include "core/files/conventions/conventions.hpp"
#include "core/formats/grouped.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kCodesSuffix = "qweight";
constexpr int kRun = 32;

uint32_t word_at(const StoredTensor& tensor, int64_t index) {
  uint32_t word = 0;
  std::memcpy(&word, &tensor.bytes[index * sizeof(word)], sizeof(word));
  return word;
}

// What has been found out about a layer.
struct Layer {
  std::string prefix;
  bool is_awq = false;
  int bits = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t groups = 0;
  int64_t group_size = 0;
  uint32_t zero_bias = 0;  // What a stored zero is short of the true one.

  [[nodiscard]] uint32_t mask() const { return (1U << bits) - 1; }
  [[nodiscard]] uint32_t middle() const { return 1U << (bits - 1); }

  [[nodiscard]] uint32_t in_every_field(uint32_t value) const { return value * (~0U / mask()); }

  // Of a matrix that is packed along N, after `addend` is added to the whole word.
  [[nodiscard]] uint32_t field_at(const StoredTensor& tensor, int64_t line, int64_t row, uint32_t addend = 0) const {
    const int64_t word = bits == 4 ? row / 8 : row / 4;
    const int64_t place = is_awq ? row % 8 / 2 + row % 2 * 4 : row & (32 / bits - 1);
    return ((word_at(tensor, line * tensor.shape[1] + word) + addend) >> (place * bits)) & mask();
  }

  [[nodiscard]] uint32_t code_at(const StoredTensor& codes, int64_t row, int64_t column) const {
    if (is_awq) return field_at(codes, column, row);
    const int64_t bit = column * bits;
    return (word_at(codes, bit / 32 * rows + row) >> (bit % 32)) & mask();
  }
};

// Empty if the shapes are those of a layer that can be read.
std::string measure(const StoredTensor& codes, const StoredTensor& zeros, const StoredTensor& scales, Layer& layer) {
  const auto is_matrix = [](const StoredTensor& each) { return each.shape.size() == 2 && !each.bytes.empty(); };
  const auto describe = [](const StoredTensor& each) { return formatted("{} {}", each.type, shape_text(each.shape)); };
  std::string problem = formatted("qweight is {}, qzeros {} and scales {}, which is neither GPTQ's layout nor AWQ's",
                                  describe(codes), describe(zeros), describe(scales));
  if (!is_matrix(codes) || !is_matrix(zeros) || !is_matrix(scales) || codes.type != "I32" || zeros.type != "I32" ||
      float_dtype(scales.type) == 0 || zeros.shape[0] != scales.shape[0]) {
    return problem;
  }
  layer.groups = scales.shape[0];
  layer.rows = scales.shape[1];
  layer.is_awq = codes.shape[1] * 8 == layer.rows;
  const int64_t bits = zeros.shape[1] * 32 / layer.rows;
  if (bits * layer.rows != zeros.shape[1] * 32 || (layer.is_awq ? bits != 4 : codes.shape[1] != layer.rows))
    return problem;
  layer.columns = layer.is_awq ? codes.shape[0] : codes.shape[0] * 32 / bits;
  if (bits != 4 && bits != 8) return formatted("it has {} bits a weight; GPTQ is read with 4 or 8", bits);
  layer.bits = static_cast<int>(bits);
  return "";
}

// Empty if the config names the layout that the shapes have.
std::string check_config(const QuantizationConfig& config, Layer& layer) {
  const char* method = layer.is_awq ? "awq" : "gptq";
  if (!config.present) {
    return formatted("it looks like {}, whose versions only the config tells apart; put its config.json beside it",
                     method);
  }
  if (config.method != method)
    return formatted("it has the shapes of {}, and the config says \"{}\"", method, config.method);
  const bool is_first = config.layout.empty() || config.layout == (layer.is_awq ? "gemm" : "gptq");
  layer.zero_bias = !layer.is_awq && is_first ? 1 : 0;
  if (is_first || (!layer.is_awq && config.layout == "gptq_v2")) return "";
  return formatted("its layout is \"{}\"; expected {}", config.layout, layer.is_awq ? "gemm" : "gptq or gptq_v2");
}

// The number of columns in the first group. Refuses an index out of range.
int64_t check_group_index(const StoredTensor& index, const Layer& layer) {
  const std::string key = layer.prefix + "g_idx";
  if (index.type != "I32" || index.shape != Shape{layer.columns}) {
    index.file.refuse("tensor \"{}\" is {} {}; expected I32 [{}]", key, index.type, shape_text(index.shape),
                      layer.columns);
  }
  int64_t in_first = 0;
  for (int64_t column = 0; column < layer.columns; ++column) {
    const auto group = static_cast<int32_t>(word_at(index, column));
    if (group < 0 || group >= layer.groups) {
      index.file.refuse("element {} of tensor \"{}\" is the group index {}, which is out of range: there are {} groups",
                        column, key, group, layer.groups);
    }
    in_first += group == 0 ? 1 : 0;
  }
  return in_first;
}

// Where each column is stored once they are sorted by group. Empty if the groups are not all of one size.
std::vector<int32_t> sorted_places(const StoredTensor* index, const Layer& layer) {
  std::vector<int32_t> places(layer.columns);
  std::vector<int64_t> taken(layer.groups);
  for (int64_t column = 0; column < layer.columns; ++column) {
    const int64_t group = index != nullptr ? word_at(*index, column) : column / layer.group_size;
    const int64_t place = group * layer.group_size + taken[group];
    if (taken[group]++ == layer.group_size || place >= layer.columns) return {};
    places[column] = static_cast<int32_t>(place);
  }
  return places;
}

std::string choose_groups(const Search& search, const StoredTensor* index, Layer& layer, Encoding& encoding) {
  const QuantizationConfig& config = search.config.quantization;
  const auto fits = [&](int64_t size) { return size > 0 && divide_up(layer.columns, size) == layer.groups; };
  const auto stated = std::ranges::find_if(config.group_sizes, fits);
  if (index == nullptr && layer.groups > 1) {
    if (config.activation_order && !search.has_group_index)
      return "the config says desc_act, but no layer has the g_idx that gives that order";
    if (std::ranges::count_if(config.group_sizes, fits) > 1) return "more than one group_size of the config fits it";
  }
  const bool is_stated = stated != config.group_sizes.end();
  layer.group_size = is_stated ? *stated : layer.columns / layer.groups;
  if (index != nullptr) layer.group_size = check_group_index(*index, layer);
  if (layer.groups == 1) layer.group_size = layer.columns;
  const bool is_guessed = index == nullptr && !is_stated;
  if (!fits(layer.group_size) || layer.columns > INT32_MAX || (is_guessed && layer.columns % layer.groups != 0)) {
    return formatted("its {} inputs do not make {} groups of one size", layer.columns, layer.groups);
  }
  if (layer.groups > 1 && layer.group_size % kRun != 0) {
    return formatted("it has groups of {}; expected a multiple of {}", layer.group_size, kRun);
  }
  const std::vector<int32_t> places = sorted_places(index, layer);
  if (places.empty()) return "the groups that its g_idx makes are not all of one size";
  encoding.block_size = layer.groups == 1 ? KL_BLOCK_WHOLE : static_cast<int32_t>(layer.group_size);
  encoding.reordered = !std::ranges::is_sorted(places);
  return "";
}

void warn_once(Search& search, const std::string& name, const std::string& text) {
  if (std::ranges::none_of(search.warnings, [&](const std::string& each) { return each.ends_with(text); })) {
    search.warnings.push_back(formatted("tensor \"{}\", and perhaps others: {}", name, text));
  }
}

// Whether any zero is off the middle code.
bool has_zero_points(Search& search, const Entry& entry, const StoredTensor& zeros, const Layer& layer) {
  const auto all_are = [&](uint32_t stored) {
    for (int64_t i = 0; i < element_count(zeros.shape); ++i) {
      if (word_at(zeros, i) != layer.in_every_field(stored)) return false;
    }
    return true;
  };
  if (all_are(layer.middle() - layer.zero_bias)) return false;
  if (search.config.quantization.symmetric == true && all_are(layer.middle() - 1 + layer.zero_bias)) {
    warn_once(search, entry.name,
              "it is symmetric, but its zeros are those of the other GPTQ version; they are read as the middle code");
    return false;
  }
  return true;
}

// GPTQ v1 has no room for a zero of 0. GPTQModel subtracts from the whole word, so that it borrows from the next field,
// and adding to the word undoes that. AutoGPTQ sets all higher fields to ones, and others change only its own field.
// They agree only in a word's last field. Empty if no other is all ones.
std::string check_zeros(const StoredTensor& zeros, const Layer& layer) {
  for (int64_t i = 0; i < element_count(zeros.shape); ++i) {
    for (int field = 0; field + 1 < 32 / layer.bits; ++field) {
      if ((word_at(zeros, i) >> (field * layer.bits) & layer.mask()) != layer.mask()) continue;
      return formatted(
          "word {} of its qzeros holds a zero point of 0, which GPTQ v1's writers store in different ways that "
          "change its neighbours; only GPTQModel's is read, and the config's meta.quantizer does not name it",
          i);
    }
  }
  return "";
}

void convert(const Layer& layer, const TensorFile& file, LoadedQuantized& q) {
  constexpr int64_t kRowsAtOnce = 64;  // So that both sides of the transposition stay in the cache.
  const StoredTensor& codes = file.tensors.at(formatted("{}{}", layer.prefix, kCodesSuffix));
  const StoredTensor& zeros = file.tensors.at(layer.prefix + "qzeros");
  const StoredTensor& scales = file.tensors.at(layer.prefix + "scales");
  const std::vector<int32_t> places = sorted_places(file.find(layer.prefix + "g_idx"), layer);
  if ((q.view.flags & KL_QUANTIZED_REORDERED) != 0) std::ranges::copy(places, q.own<int32_t>(KL_PART_COLUMN_ORDER));

  auto* own_codes = q.own<uint8_t>(KL_PART_CODES);
  auto* own_zeros = q.own<uint8_t>(KL_PART_ZEROS);
  auto* own_scales = q.own<std::byte>(KL_PART_SCALES);
  const auto row_bytes = static_cast<int64_t>(q.view.parts[KL_PART_CODES].bytes) / layer.rows;
  const int64_t scale_bytes = element_bytes(q.view.scale_dtype);
  for (int64_t first = 0; first < layer.rows; first += kRowsAtOnce) {
    const int64_t end = std::min(first + kRowsAtOnce, layer.rows);
    for (int64_t column = 0; column < layer.columns; ++column) {
      const int64_t slot = layer.bits == 4 ? Grouped<4>::slot_of(places[column]) : Grouped<8>::slot_of(places[column]);
      const int64_t bit = layer.bits * slot;
      for (int64_t row = first; row < end; ++row)
        own_codes[row * row_bytes + bit / 8] |= layer.code_at(codes, row, column) << (bit % 8);
    }
    for (int64_t group = 0; group < layer.groups; ++group) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t to = row * layer.groups + group;
        std::memcpy(own_scales + to * scale_bytes, &scales.bytes[(group * layer.rows + row) * scale_bytes],
                    scale_bytes);
        if (own_zeros != nullptr)
          own_zeros[to] = layer.field_at(zeros, group, row, layer.in_every_field(layer.zero_bias));
      }
    }
  }
}

}  // namespace

std::optional<Entry> find_gptq_or_awq(Search& search, const std::string& key, const StoredTensor& tensor) {
  if (key != kCodesSuffix && !key.ends_with(".qweight")) return std::nullopt;
  Layer layer{key.substr(0, key.size() - kCodesSuffix.size())};
  Entry entry{layer.prefix + "weight", tensor.shape, {key}};
  const StoredTensor& zeros = search.claim(entry, layer.prefix + "qzeros");
  const StoredTensor& scales = search.claim(entry, layer.prefix + "scales");
  const StoredTensor* index = search.file.find(layer.prefix + "g_idx");
  if (index != nullptr) search.claim(entry, layer.prefix + "g_idx");

  entry.problem = measure(tensor, zeros, scales, layer);
  entry.convention = layer.is_awq ? "awq" : "gptq";
  entry.encoding = {.format = layer.bits == 0 ? entry.convention : formatted("int{}_grouped", layer.bits),
                    .scale_dtype = float_dtype(scales.type)};
  entry.dtype = entry.encoding.scale_dtype != 0 ? entry.encoding.scale_dtype : KL_F16;
  if (layer.columns > 0) entry.shape = {layer.rows, layer.columns};
  if (entry.problem.empty()) entry.problem = choose_groups(search, index, layer, entry.encoding);
  if (entry.problem.empty()) entry.problem = check_config(search.config.quantization, layer);
  if (!entry.problem.empty()) return entry;
  entry.encoding.zero_points = has_zero_points(search, entry, zeros, layer);
  if (layer.zero_bias != 0 && !search.config.quantization.by_gptqmodel) entry.problem = check_zeros(zeros, layer);
  entry.convert = [layer](const TensorFile& file, LoadedQuantized& q) { convert(layer, file, q); };
  return entry;
}

}  // namespace kernlet::files
