#include <nlohmann/json.hpp>

#include "core/cli/conversion.hpp"
#include "core/cli/streams.hpp"
#include "core/files/sparse_file.hpp"

namespace kernlet::cli {
namespace {

constexpr uint64_t kLongestArray = 16;
constexpr size_t kLongestValue = 100;

double sparsity_of(const kl_sparse& a) {
  if (a.layout == KL_SPARSE_2_OF_4) return 0.5;
  const double places =
      static_cast<double>(divide_up<int64_t>(a.rows, a.vector_length)) * static_cast<double>(a.columns);
  return places > 0 ? 1 - static_cast<double>(a.indices.shape[0]) / places : 0;
}

Json json_of(const files::Checkpoint& checkpoint, const files::Entry& entry) {
  Json tensor = {{"name", entry.name},
                 {"dtype", entry.is_quantized() ? dtype_name(entry.dtype) : checkpoint.type_name(entry)},
                 {"shape", entry.shape},
                 {"bytes", checkpoint.stored_bytes(entry)},
                 {"format", nullptr}};
  if (entry.sparse) {
    const kl_sparse a = checkpoint.sparse_layout_of(entry);
    tensor.update({{"dtype", dtype_name(a.values.dtype)},
                   {"layout", a.layout == KL_SPARSE_2_OF_4 ? "2:4" : "vectors"},
                   {"vector_length", a.vector_length},
                   {"sparsity", sparsity_of(a)}});
  }
  if (!entry.is_quantized()) return tensor;
  Encoding encoding = entry.encoding;
  if (entry.problem.empty()) {
    const kl_quantized layout = checkpoint.layout_of(entry);
    encoding.block_size = layout.block_size;
    encoding.block_rows = layout.block_rows;
  }
  tensor.update({{"format", encoding.format},
                 {"convention", entry.convention},
                 {"block_size", encoding.block_size},
                 {"block_rows", encoding.block_rows != 0 ? encoding.block_rows : 1},
                 {"nested", encoding.nested},
                 {"zero_points", encoding.zero_points},
                 {"reordered", encoding.reordered},
                 {"problem", entry.problem.empty() ? Json() : Json(entry.problem)}});
  return tensor;
}

std::string type_text(const files::Checkpoint& checkpoint, const files::Entry& entry) {
  if (entry.sparse)
    return formatted("{}, {:.0f}% sparse", checkpoint.type_name(entry),
                     100 * sparsity_of(checkpoint.sparse_layout_of(entry)));
  if (!entry.is_quantized()) return checkpoint.type_name(entry);
  const bool is_converted = entry.encoding.format.ends_with("_grouped") && entry.convention != "kernlet";
  return entry.encoding.text() + (is_converted ? " from " + entry.convention : "");
}

// Cut at a character's start.
std::string shortened(const std::string& text) {
  size_t end = std::min(text.size(), kLongestValue);
  while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
  return end == text.size() ? text : text.substr(0, end) + "...";
}

void inspect_sparse(const Options& options, const files::SparseFile& matrix) {
  int64_t empty_rows = matrix.rows;
  int64_t longest = 0;
  for (int64_t i = 0, length = 0; i < std::ssize(matrix.cells); ++i) {
    length = i > 0 && matrix.cells[i - 1].row == matrix.cells[i].row ? length + 1 : 1;
    empty_rows -= length == 1 ? 1 : 0;
    longest = std::max(longest, length);
  }
  const double sparsity = 1 - static_cast<double>(matrix.cells.size()) /
                                  static_cast<double>(std::max<int64_t>(matrix.rows * matrix.columns, 1));
  print_result(options,
               {{"path", options.input},
                {"kind", matrix.kind},
                {"bytes", matrix.bytes},
                {"shape", {matrix.rows, matrix.columns}},
                {"field", matrix.field},
                {"symmetry", matrix.symmetry},
                {"stored_entries", matrix.stored_entries},
                {"entries", matrix.cells.size()},
                {"sparsity", sparsity},
                {"empty_rows", empty_rows},
                {"longest_row", longest}},
               formatted("{}: {}, {}, {} and {}\n{} x {} with {} entries ({} stored), sparsity {:.4f}\nempty rows: {}; "
                         "the longest row has {} entries",
                         printable(options.input), matrix.kind, size_text(matrix.bytes), matrix.field, matrix.symmetry,
                         matrix.rows, matrix.columns, matrix.cells.size(), matrix.stored_entries, sparsity, empty_rows,
                         longest));
}

}  // namespace

int inspect(const Options& options) {
  if (inspect_stream(options)) return 0;
  if (const std::optional matrix = files::read_if_sparse(options.input)) {
    inspect_sparse(options, *matrix);
    return 0;
  }
  const files::Checkpoint checkpoint = open_checkpoint(options.input);
  Json list = Json::array();
  Table table = {{"tensor", "shape", "type", "size", ""}};
  size_t quantized = 0;
  size_t pruned = 0;
  for (const auto& [name, entry] : checkpoint.entries) {
    list.push_back(json_of(checkpoint, entry));
    table.push_back({name, shape_text(entry.shape), type_text(checkpoint, entry),
                     size_text(checkpoint.stored_bytes(entry)),
                     entry.problem.empty() ? "" : "cannot be decoded: " + entry.problem});
    quantized += entry.is_quantized() ? 1 : 0;
    pruned += entry.sparse ? 1 : 0;
  }
  // Sorted, since an object that keeps its order takes quadratic time to fill.
  const auto metadata = nlohmann::json::parse(checkpoint.metadata_json(kLongestArray));
  const files::TensorFile& file = checkpoint.file;
  if (options.json) {
    Json members = Json::object();
    for (const auto& [key, value] : metadata.items()) members.get_ref<Json::object_t&>().emplace_back(key, value);
    print_json({{"path", options.input},
                {"kind", file.kind},
                {"bytes", file.bytes()},
                {"shards", file.shards.size()},
                {"metadata", members},
                {"tensors", list}});
    return 0;
  }
  print_line(formatted("{}: {}{}, {}, {} of {} tensors quantized{}", options.input, file.kind,
                       file.shards.size() > 1 ? formatted(" of {} shards", file.shards.size()) : "",
                       size_text(file.bytes()), quantized, list.size(),
                       pruned > 0 ? formatted(" and {} pruned", pruned) : ""));
  if (!checkpoint.config.model_type.empty()) print_line("model type: " + checkpoint.config.model_type);
  for (const auto& [key, value] : metadata.items()) {
    print_line(
        formatted("metadata {}: {}", key, shortened(value.is_string() ? value.get<std::string>() : value.dump())));
  }
  print_table(table);
  return 0;
}

}  // namespace kernlet::cli
