#include "core/api/boundary.hpp"
#include "core/base/json.hpp"
#include "core/formats/search/schemes.hpp"
#include "loader/diagnosis.hpp"

using namespace kernlet;

namespace {

// What kl_describe says of a format, so that the text is put together by one function.
struct FormatFacts {
  const char* name;
  int id;
  Rules rules;
  Encoder encoder;
  PartLayout (*layout)(const Weights&, int role);
  const gguf::FileType* file_type = nullptr;
};

std::string describe_gguf_type(const gguf::FileType& type, i64 block_bytes) {
  return json_object({{"name", json_string(type.name)},
                      {"number", std::to_string(type.number)},
                      {"file_type", type.mostly < 0 ? "null" : std::to_string(type.mostly)},
                      {"block_bytes", std::to_string(block_bytes)}});
}

std::string describe_format(const FormatFacts& format) {
  // The parts of a tensor of one block give the sizes.
  kl_quantized one_block{};
  one_block.format = format.id;
  one_block.block_size = format.rules.default_block;
  one_block.scale_dtype = KL_F16;
  one_block.view.rank = 1;
  one_block.view.shape[0] = std::max(format.rules.default_block, 1);
  const Weights w = weights_of(one_block);
  const PartLayout codes = format.layout(w, kCodes);
  return json_object(
      {{"name", json_string(format.name)},
       {"id", std::to_string(format.id)},
       {"column_multiple", std::to_string(format.rules.column_multiple)},
       {"encoder", format.encoder == Encoder::kNone ? "null" : json_string("everywhere")},
       {"has_search", search::is_searched(format.id) ? "true" : "false"},
       {"blocks_cross_rows", format.rules.blocks == Blocks::kPowerOfTwo ? "true" : "false"},
       {"code_alignment", std::to_string(codes.alignment)},
       {"scale_bytes", std::to_string(format.layout(w, kScales).bytes)},
       {"gguf", format.file_type == nullptr ? "null" : describe_gguf_type(*format.file_type, codes.bytes)}});
}

std::string describe_formats() {
  std::vector<std::string> formats;
  EveryFormat::for_each([&]<class Format>(Format) {
    FormatFacts facts{Format::kName, Format::kId, Format::kRules, Format::kEncoder, Format::layout};
    if constexpr (requires { Format::kFileType; }) facts.file_type = &Format::kFileType;
    formats.push_back(describe_format(facts));
  });
  return json_object({{"formats", json_array(formats)}});
}

}  // namespace

kl_status kl_describe(kl_context* context, const char* topic, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const std::string_view name = &required("topic", topic);
    if (name == "context") {
      give_text(context_of(context).describe(), json, capacity, needed);
    } else if (name == "system") {
      const Settings settings = context != nullptr ? context_of(context).settings() : resolve_plugin_settings({});
      give_text(describe_machine(this_machine(), settings), json, capacity, needed);
    } else if (name == "formats") {
      give_text(describe_formats(), json, capacity, needed);
    } else {
      fail(KL_INVALID, "topic is \"{}\"; expected system, context or formats", name);
    }
  });
}

kl_status kl_describe_coverage(const char* gpus, const char* driver, char* json, uint64_t capacity, uint64_t* needed) {
  return guarded(__func__, [&] {
    const Machine machine = imagined_machine(&required("gpus", gpus), &required("driver", driver));
    give_text(describe_machine(machine, resolve_plugin_settings({})), json, capacity, needed);
  });
}
