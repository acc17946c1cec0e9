// bitsandbytes' keys for 4-bit and row-wise int8 tensors.
#include <cmath>

#include "core/base/fork.hpp"
#include "core/files/conventions/conventions.hpp"
#include "core/files/conventions/state.hpp"

namespace kernlet::files {
namespace {

constexpr const char* kConvention = "bitsandbytes";
constexpr std::string_view kStateInfix = ".quant_state.bitsandbytes__";
constexpr const char* kLevelsSuffix = ".quant_map";
constexpr int kNestedBlock = 256;
constexpr std::pair<int, const char*> kBitsandbytesSuffixes[] = {{KL_PART_CODES, ""},
                                                                 {KL_PART_SCALES, ".absmax"},
                                                                 {KL_PART_SCALE_SCALES, ".nested_absmax"},
                                                                 {KL_PART_SCALE_TABLE, ".nested_quant_map"}};

// The keys of an int8 layer are its prefix and these.
constexpr std::string_view kWeight = "weight";
constexpr std::string_view kRowScales = "SCB";
constexpr const char* kRowLayout = "weight_format";

bool has_part(bool nested, int role) { return nested || role <= KL_PART_SCALES; }
bool is_4bit(std::string_view format) { return format == "nf4" || format == "fp4"; }

// Nothing unless the key's last component is `member`.
std::optional<std::string> prefix_of(const std::string& key, std::string_view member) {
  if (key != member && !key.ends_with(formatted(".{}", member))) return std::nullopt;
  return key.substr(0, key.size() - member.size());
}

// As bitsandbytes stores them, with FP4's negative zero as a positive one.
const HostArray& stored_levels(const std::string& format) {
  const auto make = [](const char* name) {
    HostArray levels = levels_of(name);
    for (int code = 0; code < levels.count(); ++code) levels.set(code, levels.at(code) + 0.0F);
    return levels;
  };
  const auto& [nf4, fp4] = made_once([&] { return new std::pair(make("nf4"), make("fp4")); });
  return format == "nf4" ? nf4 : fp4;
}

// In whichever floating-point type the table is stored.
void check_levels(const std::string& key, const StoredTensor& stored, const std::string& format) {
  const HostArray& levels = stored_levels(format);
  bool same = float_dtype(stored.type) != 0 && element_count(stored.shape) == levels.count();
  for (int code = 0; same && code < levels.count(); ++code) {
    const PlainTensor table(key, stored);
    const int32_t dtype = table.view().dtype;
    const float rounded = with_float_type(dtype, [&]<class T>(T) { return T::from(levels.at(code)).widen(); });
    same = load_float(table.view().data, dtype, code) == rounded;
  }
  if (!same) stored.file.refuse("tensor \"{}\" is not the table of {}", key, format);
}

Entry read_4bit(const Search& search, const std::string& key, const StoredTensor& tensor, size_t infix) {
  const State state(key, tensor);
  const std::string format = key.substr(infix + kStateInfix.size());
  state.require(is_4bit(format) && state["quant_type"] == format, "quant_type");
  Entry entry{key.substr(0, infix), state.shape(), {}, kConvention, {format, state.integer("blocksize", 1)},
              state.dtype("dtype")};

  const bool nested =
      state.json().contains("nested_offset") || search.file.find(entry.name + ".nested_absmax") != nullptr;
  entry.encoding.nested = nested;
  if (nested) {
    state.require(state["nested_blocksize"] == kNestedBlock, "nested_blocksize, which must be 256");
    state.require(state["nested_dtype"] == "float32", "nested_dtype, which must be float32");
    state.require(state["nested_offset"].is_number() &&
                      std::abs(state["nested_offset"].get<double>()) <= std::numeric_limits<float>::max(),
                  "nested_offset");
  }
  for (const auto& [role, suffix] : kBitsandbytesSuffixes) {
    if (has_part(nested, role)) search.claim_part(entry, role, entry.name + suffix);
  }
  search.claim(entry, key);
  search.claim(entry, entry.name + kLevelsSuffix);
  entry.convert = [levels = entry.name + kLevelsSuffix, format, nested,
                   offset = nested ? state["nested_offset"].get<float>() : 0](const TensorFile& file,
                                                                              LoadedQuantized& q) {
    check_levels(levels, file.tensors.at(levels), format);
    if (nested) *q.own<float>(KL_PART_SCALE_OFFSET) = offset;
  };
  return entry;
}

Entry read_int8(const Search& search, const std::string& prefix) {
  Entry entry{formatted("{}{}", prefix, kWeight), {}, {}, kConvention, {"int8"}, search.model_dtype()};
  search.claim_part(entry, KL_PART_CODES, entry.name);
  search.claim_part(entry, KL_PART_SCALES, formatted("{}{}", prefix, kRowScales));
  const StoredTensor& codes = search.file.tensors.at(entry.name);
  if (codes.type != "I8")
    codes.file.refuse("tensor \"{}\" has row scales, but is {}; expected I8", entry.name, codes.type);
  entry.shape = codes.shape;
  if (search.file.find(prefix + kRowLayout) != nullptr) {
    const auto layout = search.claim(entry, prefix + kRowLayout).bytes;
    if (std::ranges::count(layout, std::byte{0}) != std::ssize(layout)) {
      entry.problem = "its weight_format is one of bitsandbytes' old tiled layouts; only row-major is read";
    }
  }
  return entry;
}

// As Python's json module writes it, so that the bytes are bitsandbytes' own.
std::string state_text(const HostQuantized& q, const std::string& format) {
  const kl_quantized& layout = q.description;
  std::string text = formatted(R"({{"quant_type": "{}", "blocksize": {}, "dtype": "{}", "shape": {})", format,
                               layout.block_size, torch_name(layout.view.dtype), shape_text(shape_of(layout.view)));
  if ((layout.flags & KL_QUANTIZED_NESTED) != 0) {
    std::string offset =
        formatted("{}", static_cast<double>(load_float(q.parts[KL_PART_SCALE_OFFSET].data(), KL_F32, 0)));
    if (offset.find_first_of(".e") == std::string::npos) offset += ".0";
    text +=
        formatted(R"(, "nested_blocksize": {}, "nested_dtype": "float32", "nested_offset": {})", kNestedBlock, offset);
  }
  return text + "}";
}

}  // namespace

std::optional<Entry> find_bitsandbytes(Search& search, const std::string& key, const StoredTensor& tensor) {
  if (const size_t infix = key.rfind(kStateInfix); infix != std::string::npos)
    return read_4bit(search, key, tensor, infix);
  if (const auto prefix = prefix_of(key, kRowScales)) return read_int8(search, *prefix);
  return std::nullopt;
}

std::vector<StoredForm> bitsandbytes_form(const std::string& name, const kl_quantized& layout,
                                          const std::string& format) {
  if (const auto prefix = prefix_of(name, kWeight); prefix && format == "int8" && layout.view.rank == 2) {
    return {{{name, "I8", extents_of(layout.view)}, KL_PART_CODES},
            part_form(formatted("{}{}", *prefix, kRowScales), layout, KL_PART_SCALES),
            {{*prefix + kRowLayout, "U8", {}}, -1, [](const HostQuantized&) { return Bytes(1); }}};
  }
  if (!is_4bit(format)) return {};
  std::vector<StoredForm> form;
  for (const auto& [role, suffix] : kBitsandbytesSuffixes) {
    if (has_part((layout.flags & KL_QUANTIZED_NESTED) != 0, role))
      form.push_back(part_form(name + suffix, layout, role));
  }
  form[0].plan.shape.push_back(1);
  form.push_back({{name + kLevelsSuffix, "F32", {16}}, -1, [format](const HostQuantized&) {
                    return stored_levels(format).bytes;
                  }});
  form.push_back(text_form(formatted("{}{}{}", name, kStateInfix, format),
                           [format](const HostQuantized& q) { return state_text(q, format); }));
  return form;
}

}  // namespace kernlet::files
