#include "core/client/format_info.hpp"

#include <nlohmann/json.hpp>

#include "core/base/error.hpp"
#include "core/base/fork.hpp"
#include "core/client/context.hpp"

namespace kernlet {
namespace {

std::optional<FormatInfo::Gguf> read_gguf_type(const nlohmann::json& type) {
  if (type.is_null()) return std::nullopt;
  const nlohmann::json& file_type = type["file_type"];
  return FormatInfo::Gguf{type["name"], type["number"], file_type.is_null() ? -1 : file_type.get<int>(),
                          type["block_bytes"]};
}

std::vector<FormatInfo> read_formats() {
  std::vector<FormatInfo> formats;
  const auto described = nlohmann::json::parse(describe(nullptr, "formats"));
  for (const auto& format : described["formats"]) {
    formats.push_back({.name = format["name"],
                       .id = format["id"],
                       .column_multiple = format["column_multiple"],
                       .has_encoder = !format["encoder"].is_null(),
                       .has_search = format["has_search"],
                       .code_alignment = format["code_alignment"],
                       .scale_bytes = format["scale_bytes"],
                       .gguf = read_gguf_type(format["gguf"])});
  }
  return formats;
}

}  // namespace

const std::vector<FormatInfo>& every_format() {
  return made_once([] { return new std::vector(read_formats()); });
}

const FormatInfo& format_named(const std::string& name) {
  const auto found = std::ranges::find(every_format(), name, &FormatInfo::name);
  if (found == every_format().end()) fail(KL_UNSUPPORTED, "there is no format \"{}\"", name);
  return *found;
}

const FormatInfo& format_of(const kl_quantized& q) {
  const auto found = std::ranges::find(every_format(), q.format, &FormatInfo::id);
  if (found == every_format().end()) fail(KL_UNSUPPORTED, "there is no format {}", q.format);
  return *found;
}

int32_t part_dtype(const kl_quantized& q, int role) {
  if (role == KL_PART_CODES || role == KL_PART_ZEROS) return KL_U8;
  if (role == KL_PART_COLUMN_ORDER) return KL_I32;
  if (role != KL_PART_SCALES) return KL_F32;
  if (q.scale_dtype != 0) return q.scale_dtype;
  return (q.flags & KL_QUANTIZED_NESTED) != 0 || format_of(q).scale_bytes == 1 ? KL_U8 : KL_F32;
}

int64_t part_alignment(const kl_quantized& q, int role) {
  return role == KL_PART_CODES ? format_of(q).code_alignment : element_bytes(part_dtype(q, role));
}

}  // namespace kernlet
