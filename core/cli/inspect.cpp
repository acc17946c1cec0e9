#include <nlohmann/json.hpp>

#include "core/cli/checkpoint.hpp"
#include "core/cli/commands.hpp"
#include "core/cli/output.hpp"

namespace kernlet::cli {

int inspect(const Options& options) {
  const Checkpoint checkpoint(options.input);
  std::map<std::string, Json> tensors;
  for (const auto& [name, tensor] : checkpoint.dense) {
    tensors[name] = {{"name", name},
                     {"dtype", lower_case(tensor.type)},
                     {"shape", tensor.shape},
                     {"bytes", tensor.bytes.size()},
                     {"format", nullptr}};
  }
  for (const auto& [name, entry] : checkpoint.quantized) {
    tensors[name] = {{"name", name},
                     {"dtype", dtype_name(entry.dtype)},
                     {"shape", entry.shape},
                     {"bytes", checkpoint.stored_bytes(entry)},
                     {"format", entry.encoding.format},
                     {"block_size", entry.encoding.block_size},
                     {"nested", entry.encoding.nested}};
  }

  const uint64_t bytes = checkpoint.file.file.bytes().size();
  Json list = Json::array();
  Table table = {{"tensor", "shape", "type", "size"}};
  for (const auto& [name, tensor] : tensors) {
    list.push_back(tensor);
    std::string type = tensor["dtype"];
    if (!tensor["format"].is_null()) {
      type = formatted("{} (from {}, blocks of {}{})", tensor["format"].get<std::string>(), type,
                       tensor["block_size"].get<int>(), tensor["nested"].get<bool>() ? ", nested" : "");
    }
    table.push_back({name, shape_text(tensor["shape"].get<Shape>()), type, size_text(tensor["bytes"])});
  }
  if (options.json) {
    print_json({{"path", options.input},
                {"kind", checkpoint.file.kind},
                {"bytes", bytes},
                {"metadata", checkpoint.file.metadata},
                {"tensors", list}});
    return 0;
  }
  print_line(formatted("{}: {}, {}, {} of {} tensors in a 4-bit format", options.input, checkpoint.file.kind,
                       size_text(bytes), checkpoint.quantized.size(), tensors.size()));
  for (const auto& [key, value] : checkpoint.file.metadata) print_line(formatted("metadata {}: {}", key, value));
  print_table(table);
  return 0;
}

}  // namespace kernlet::cli
