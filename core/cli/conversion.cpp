#include "core/cli/conversion.hpp"

#include <nlohmann/json.hpp>

#include "core/cli/output.hpp"

namespace kernlet::cli {

Outcome keep(files::SafetensorsWriter& writer, const std::string& name, const files::StoredTensor& tensor,
             const std::string& reason) {
  writer.write(name, tensor.bytes);
  return {name, tensor.shape, lower_case(tensor.type), tensor.bytes.size(), tensor.bytes.size(), std::nullopt, reason};
}

void print_outcomes(const Options& options, const Checkpoint& input, std::vector<Outcome> outcomes,
                    uint64_t output_bytes) {
  std::ranges::sort(outcomes, {}, &Outcome::name);
  Json list = Json::array();
  Table table = {{"tensor", "shape", "type", "before", "after", ""}};
  size_t converted = 0;
  for (const Outcome& each : outcomes) {
    const bool kept = !each.kept_because.empty();
    converted += kept ? 0 : 1;
    list.push_back({{"name", each.name},
                    {"shape", each.shape},
                    {"type", each.type},
                    {"bytes_before", each.bytes_before},
                    {"bytes_after", each.bytes_after},
                    {"error", each.error ? Json(*each.error) : Json()},
                    {"kept", kept ? Json(each.kept_because) : Json()}});
    const std::string error = each.error ? formatted("error {:.2f}%", 100 * *each.error) : "";
    table.push_back({each.name, shape_text(each.shape), each.type, size_text(each.bytes_before),
                     size_text(each.bytes_after), kept ? formatted("kept: {}", each.kept_because) : error});
  }
  const uint64_t input_bytes = input.file.file.bytes().size();
  if (options.json) {
    print_json(
        {{"output", options.output}, {"bytes_before", input_bytes}, {"bytes_after", output_bytes}, {"tensors", list}});
    return;
  }
  print_table(table);
  print_line(formatted("Wrote {}: {} from {}, with {} of {} tensors converted.", options.output,
                       size_text(output_bytes), size_text(input_bytes), converted, outcomes.size()));
}

}  // namespace kernlet::cli
