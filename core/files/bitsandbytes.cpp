#include "core/files/bitsandbytes.hpp"

#include <cmath>
#include <cstring>

#include "core/files/json_input.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kStateInfix = ".quant_state.bitsandbytes__";
constexpr const char* kLevelsSuffix = ".quant_map";
constexpr int kNestedBlock = 256;

constexpr std::pair<int, const char*> kPartSuffixes[] = {{KL_PART_CODES, ""},
                                                         {KL_PART_SCALES, ".absmax"},
                                                         {KL_PART_SCALE_SCALES, ".nested_absmax"},
                                                         {KL_PART_SCALE_TABLE, ".nested_quant_map"}};

constexpr std::pair<int32_t, const char*> kTorchTypes[] = {
    {KL_F32, "float32"}, {KL_F16, "float16"}, {KL_BF16, "bfloat16"}};

bool is_nested(const kl_quantized& q) { return (q.flags & KL_QUANTIZED_NESTED) != 0; }
bool has_part(bool nested, int role) { return nested || role <= KL_PART_SCALES; }
const char* part_type(bool nested, int role) {
  return role == KL_PART_CODES || (nested && role == KL_PART_SCALES) ? "U8" : "F32";
}

std::string state_key(const std::string& name, const std::string& format_name) {
  return formatted("{}{}{}", name, kStateInfix, format_name);
}

// In whichever floating-point type the table is stored.
bool has_levels(const TensorFile& file, const std::string& key, const HostArray& levels) {
  const FloatTensor stored(file, key);
  if (element_count(stored.view()) != 16) return false;
  for (int code = 0; code < 16; ++code) {
    const float level = levels.at(code);
    const float rounded = with_float_type(stored.view().dtype, [&]<class T>(T) { return T::from(level).widen(); });
    if (load_float(stored.view().data, stored.view().dtype, code) != rounded) return false;
  }
  return true;
}

QuantizedEntry read_state(const TensorFile& file, const std::string& key, size_t infix) {
  const auto bytes = file.tensors.at(key).bytes;
  const std::string what = formatted("tensor \"{}\"", key);
  const nlohmann::json state =
      parse_object(file.file, what, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  const auto require = [&](bool valid, const char* field) {
    if (!valid) file.file.refuse("{} lacks a valid {}", what, field);
  };
  const auto member = [&](const char* field) { return state.value(field, nlohmann::json()); };

  QuantizedEntry entry;
  entry.name = key.substr(0, infix);
  entry.encoding.format = key.substr(infix + kStateInfix.size());
  require(string_in(state, "quant_type") == entry.encoding.format, "quant_type");
  require(member("blocksize").is_number_unsigned() && member("blocksize") > 0 && member("blocksize") <= INT32_MAX,
          "blocksize");
  entry.encoding.block_size = member("blocksize").get<int32_t>();
  for (const auto& [dtype, name] : kTorchTypes) {
    if (string_in(state, "dtype") == name) entry.dtype = dtype;
  }
  require(entry.dtype != 0, "dtype");
  const auto shape = sizes_in(state, "shape");
  require(shape && shape->size() <= KL_MAX_RANK && checked_size(*shape, 4), "shape");
  entry.shape = shape.value_or(Shape{});

  entry.encoding.nested = state.contains("nested_offset") || file.tensors.contains(entry.name + ".nested_absmax");
  if (entry.encoding.nested) {
    require(member("nested_blocksize") == kNestedBlock, "nested_blocksize, which must be 256");
    require(string_in(state, "nested_dtype") == "float32", "nested_dtype, which must be float32");
    require(member("nested_offset").is_number() &&
                std::abs(member("nested_offset").get<double>()) <= std::numeric_limits<float>::max(),
            "nested_offset");
    entry.offset = member("nested_offset").get<float>();
  }
  entry.keys = {key, entry.name + kLevelsSuffix};
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (has_part(entry.encoding.nested, role)) entry.keys.push_back(entry.name + suffix);
  }
  return entry;
}

// As Python's json module writes it, so that the bytes are bitsandbytes' own.
std::string state_text(const HostQuantized& q, const std::string& format_name) {
  const kl_quantized& layout = q.description;
  const auto* type = std::ranges::find(kTorchTypes, layout.view.dtype, &std::pair<int32_t, const char*>::first);
  std::string text = formatted(R"({{"quant_type": "{}", "blocksize": {}, "dtype": "{}", "shape": {})", format_name,
                               layout.block_size, type->second, shape_text(shape_of(layout.view)));
  if (is_nested(layout)) {
    std::string offset =
        formatted("{}", static_cast<double>(load_float(q.parts[KL_PART_SCALE_OFFSET].data(), KL_F32, 0)));
    if (offset.find_first_of(".e") == std::string::npos) offset += ".0";
    text +=
        formatted(R"(, "nested_blocksize": {}, "nested_dtype": "float32", "nested_offset": {})", kNestedBlock, offset);
  }
  return text + "}";
}

}  // namespace

std::map<std::string, QuantizedEntry> find_quantized(const TensorFile& file) {
  std::map<std::string, QuantizedEntry> entries;
  for (const auto& [key, tensor] : file.tensors) {
    const size_t infix = key.rfind(kStateInfix);
    if (infix == std::string::npos) continue;
    const QuantizedEntry entry = read_state(file, key, infix);
    for (const std::string& part : entry.keys) {
      if (!file.tensors.contains(part)) {
        file.file.refuse("the quantized tensor \"{}\" lacks its part \"{}\"", entry.name, part);
      }
    }
    if (!entries.emplace(entry.name, entry).second) file.file.refuse("\"{}\" is described in two formats", entry.name);
  }
  return entries;
}

HostQuantized load_quantized(const TensorFile& file, const QuantizedEntry& entry) {
  kl_quantized layout{};
  try {
    layout = describe_quantized(host_tensor(nullptr, entry.dtype, entry.shape), entry.encoding);
  } catch (const Error& error) {
    file.file.refuse("tensor \"{}\" cannot be decoded: {}", entry.name, error.what());
  }
  if (!has_levels(file, entry.name + kLevelsSuffix, levels_of(entry.encoding.format))) {
    file.file.refuse("tensor \"{}{}\" is not the table of {}", entry.name, kLevelsSuffix, entry.encoding.format);
  }
  // Sizes first, so that a false shape allocates nothing. The codes may be labelled as any type.
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (!has_part(entry.encoding.nested, role)) continue;
    const StoredTensor& part = file.tensors.at(entry.name + suffix);
    const char* type = part_type(entry.encoding.nested, role);
    if (part.bytes.size() != layout.parts[role].bytes || (role != KL_PART_CODES && part.type != type)) {
      file.file.refuse("tensor \"{}{}\" has {} bytes of {}; shape {} in blocks of {} needs {} bytes of {}", entry.name,
                       suffix, part.bytes.size(), part.type, shape_text(entry.shape), layout.block_size,
                       layout.parts[role].bytes, type);
    }
  }
  HostQuantized q(layout);
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (!has_part(entry.encoding.nested, role)) continue;
    std::ranges::copy(file.tensors.at(entry.name + suffix).bytes, q.parts[role].begin());
    if (std::string_view(part_type(entry.encoding.nested, role)) != "F32") continue;
    for (int64_t i = 0; i < std::ssize(q.parts[role]) / 4; ++i) {
      if (!is_finite(load_float(q.parts[role].data(), KL_F32, i))) {
        file.file.refuse("element {} of tensor \"{}{}\" is NaN or infinite", i, entry.name, suffix);
      }
    }
  }
  if (entry.encoding.nested) store_float(q.parts[KL_PART_SCALE_OFFSET].data(), KL_F32, 0, entry.offset);
  return q;
}

std::vector<PlannedTensor> plan_quantized(const std::string& name, const kl_quantized& q,
                                          const std::string& format_name) {
  std::vector<PlannedTensor> tensors = {{name + kLevelsSuffix, "F32", {16}},
                                        {state_key(name, format_name), "U8", {}, true}};
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (!has_part(is_nested(q), role)) continue;
    const char* type = part_type(is_nested(q), role);
    const auto count = static_cast<int64_t>(q.parts[role].bytes) * 8 / type_bits(type);
    tensors.push_back({name + suffix, type, role == KL_PART_CODES ? Shape{count, 1} : Shape{count}});
  }
  return tensors;
}

void write_quantized(SafetensorsWriter& writer, const std::string& name, const HostQuantized& q,
                     const std::string& format_name) {
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (has_part(is_nested(q.description), role)) writer.write(name + suffix, q.parts[role]);
  }
  writer.write(name + kLevelsSuffix, levels_of(format_name).bytes);
  const std::string state = state_text(q, format_name);
  writer.write(state_key(name, format_name), std::as_bytes(std::span(state)));
}

}  // namespace kernlet::files
