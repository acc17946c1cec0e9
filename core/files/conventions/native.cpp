// kernlet's own keys, for the formats that have no others in safetensors. They hold a kl_quantized as it is.
#include "core/files/conventions/conventions.hpp"
#include "core/files/conventions/state.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kStateSuffix = ".quant_state.kernlet";
constexpr int kVersion = 1;
constexpr std::pair<int, const char*> kPartSuffixes[] = {
    {KL_PART_CODES, ""},       {KL_PART_SCALES, ".scales"}, {KL_PART_SCALE_SCALES, ".scale_scales"},
    {KL_PART_TABLE, ".table"}, {KL_PART_ZEROS, ".zeros"},   {KL_PART_COLUMN_ORDER, ".column_order"}};
constexpr const char* kFields[] = {"version",    "format",      "dtype",       "shape",    "block_size",
                                   "block_rows", "scale_dtype", "zero_points", "reordered"};

bool is_stored(const kl_quantized& layout, int role) { return role == KL_PART_CODES || layout.parts[role].bytes > 0; }

bool flag_in(const State& state, const char* field) {
  state.require(state[field].is_null() || state[field].is_boolean(), field);
  return state[field] == true;
}

}  // namespace

std::optional<Entry> find_native(Search& search, const std::string& key, const StoredTensor& tensor) {
  if (!key.ends_with(kStateSuffix)) return std::nullopt;
  const State state(key, tensor);
  state.require_known(kFields, kVersion);
  Entry entry{key.substr(0, key.size() - kStateSuffix.size()), state.shape(), {}, "kernlet"};
  entry.dtype = state.dtype("dtype");
  entry.encoding = {.format = string_in(state.json(), "format"),
                    .block_size = state.integer("block_size", KL_BLOCK_WHOLE),
                    .block_rows = state["block_rows"].is_null() ? 0 : state.integer("block_rows", KL_BLOCK_WHOLE),
                    .zero_points = flag_in(state, "zero_points"),
                    .reordered = flag_in(state, "reordered"),
                    .scale_dtype = state["scale_dtype"].is_null() ? 0 : state.dtype("scale_dtype")};
  kl_quantized layout{};
  try {
    layout = describe_quantized(host_tensor(nullptr, entry.dtype, entry.shape), entry.encoding);
  } catch (const Error& error) {
    tensor.file.refuse("tensor \"{}\" cannot be decoded: {}", entry.name, error.what());
  }
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (is_stored(layout, role)) search.claim_part(entry, role, entry.name + suffix);
  }
  search.claim(entry, key);
  return entry;
}

std::vector<StoredForm> native_form(const std::string& name, const kl_quantized& layout, const std::string& format) {
  nlohmann::json state = {{"version", kVersion},
                          {"format", format},
                          {"dtype", torch_name(layout.view.dtype)},
                          {"shape", extents_of(layout.view)},
                          {"block_size", layout.block_size}};
  if (layout.block_rows != 0) state["block_rows"] = layout.block_rows;
  if (layout.scale_dtype != 0) state["scale_dtype"] = torch_name(layout.scale_dtype);
  if ((layout.flags & KL_QUANTIZED_ZERO_POINTS) != 0) state["zero_points"] = true;
  if ((layout.flags & KL_QUANTIZED_REORDERED) != 0) state["reordered"] = true;

  std::vector<StoredForm> form;
  for (const auto& [role, suffix] : kPartSuffixes) {
    if (is_stored(layout, role)) form.push_back(part_form(name + suffix, layout, role));
  }
  form.push_back(
      text_form(formatted("{}{}", name, kStateSuffix), [text = state.dump()](const HostQuantized&) { return text; }));
  return form;
}

}  // namespace kernlet::files
