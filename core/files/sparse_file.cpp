#include "core/files/sparse_file.hpp"

#include <numeric>

#include "core/base/system.hpp"
#include "core/files/gzip.hpp"
#include "core/files/text_lines.hpp"

namespace kernlet::files {
namespace {

using Reader = SparseFile (*)(const MappedFile&);

Reader reader_for_text(const MappedFile& file) {
  constexpr size_t kLookedAt = 4096;
  const MappedFile start(file.path(), file.text().substr(0, kLookedAt));
  TextLines lines(start, " \t,%");
  const std::string first = lines.next_line() ? lower_case(lines.rest_of_line()) : "";
  if (first.starts_with("matrixmarket")) return read_matrix_market;
  if (lines.words_left() == 3 && first.find(',') != std::string::npos &&
      first.find_first_not_of("0123456789 \t,") == std::string::npos)
    return read_smtx;

  const std::string name = lower_case(file.path());
  if (!name.ends_with("mtx") && !name.ends_with("mtx.gz")) return nullptr;
  if (file.text().starts_with("\xFF\xFE") || file.text().starts_with("\xFE\xFF"))
    file.refuse("it is UTF-16; save it as UTF-8");
  return name.ends_with(".smtx") ? read_smtx : name.ends_with(".mtx") ? read_matrix_market : nullptr;
}

// SuiteSparse's archives have NAME.mtx, and beside it NAME_b.mtx and the like.
TarMember matrix_among(const MappedFile& archive, std::vector<TarMember> members) {
  std::erase_if(members,
                [](const TarMember& each) { return !has_suffix(each.name, "mtx") || each.name.starts_with("._"); });
  if (members.empty()) archive.refuse("its archive has no Matrix Market or smtx file");
  const TarMember& main =
      *std::ranges::min_element(members, {}, [](const TarMember& each) { return each.name.size(); });
  const std::string stem = std::string(main.name.substr(0, main.name.rfind('.'))) + "_";
  for (const TarMember& each : members) {
    if (&each != &main && !each.name.starts_with(stem)) {
      archive.refuse("its archive has several matrices, such as \"{}\" and \"{}\"; unpack it with tar, and name one",
                     printable(main.name), printable(each.name));
    }
  }
  return main;
}

SparseFile read_gzip(const MappedFile& file) {
  const std::string bytes = gunzip(file);
  const MappedFile unpacked(file.path(), bytes);
  const std::vector<TarMember> members = tar_members(unpacked);
  const MappedFile text(file.path(),
                        members.empty() ? std::string_view(bytes) : matrix_among(unpacked, members).contents);
  const Reader read = reader_for_text(text);
  if (read == nullptr) file.refuse("it is compressed, and holds no Matrix Market or smtx file; gunzip unpacks it");
  SparseFile matrix = read(text);
  matrix.bytes = file.text().size();
  return matrix;
}

// Null if it is neither.
Reader reader_for(const MappedFile& file) {
  const auto is_named = [&](const char* suffix) { return has_suffix(file.path(), suffix); };
  // A safetensors file may start with gzip's two bytes.
  const bool is_packed = is_gzip(file) && std::ranges::any_of(std::array{"mtx", ".gz", ".tgz"}, is_named);
  return is_packed ? read_gzip : reader_for_text(file);
}

}  // namespace

void SparseFile::put_in_order() {
  const auto place = [](const Cell& cell) { return int64_t{cell.row} << 32 | cell.column; };
  if (!std::ranges::is_sorted(cells, {}, place)) std::ranges::stable_sort(cells, {}, place);
  size_t kept = 0;
  for (const Cell& cell : cells) {
    if (kept > 0 && place(cells[kept - 1]) == place(cell)) {
      cells[kept - 1].value += cell.value;
    } else {
      cells[kept++] = cell;
    }
  }
  cells.resize(kept);
}

HostSparse SparseFile::csr() const {
  const int64_t count = std::ssize(cells);
  HostSparse matrix({sizeof(kl_sparse),
                     0,
                     KL_SPARSE_VECTORS,
                     1,
                     rows,
                     columns,
                     host_tensor(nullptr, KL_I64, {rows + 1}),
                     host_tensor(nullptr, KL_I32, {count}),
                     host_tensor(nullptr, KL_F64, {count}),
                     {}});
  const kl_sparse a = matrix.view();
  auto* offsets = static_cast<int64_t*>(a.offsets.data);
  for (int64_t i = 0; i < count; ++i) {
    ++offsets[cells[i].row + 1];
    static_cast<int32_t*>(a.indices.data)[i] = cells[i].column;
    static_cast<double*>(a.values.data)[i] = cells[i].value;
  }
  std::partial_sum(offsets, offsets + rows + 1, offsets);
  return matrix;
}

// Three lines: the sizes, the offsets of the rows, and the columns.
SparseFile read_smtx(const MappedFile& file) {
  TextLines lines(file, " \t,");
  lines.next_line();
  SparseFile matrix{"smtx", file.text().size()};
  matrix.rows = lines.integer("a number of rows", 0, INT32_MAX);
  matrix.columns = lines.integer("a number of columns", 0, INT32_MAX);
  const int64_t count = matrix.stored_entries = lines.integer("a number of entries", 0, INT64_MAX);
  lines.require_end_of_line();

  lines.next_line();
  TextLines offsets = lines;
  if (offsets.words_left() != matrix.rows + 1)
    offsets.refuse("it has {} offsets; expected {}, for the header's {} rows", offsets.words_left(), matrix.rows + 1,
                   matrix.rows);
  lines.next_line();
  if (lines.words_left() != count)
    lines.refuse("it has {} columns; expected the header's {} entries", lines.words_left(), count);

  matrix.cells.reserve(count);
  offsets.integer("a first offset", 0, 0);
  for (int32_t row = 0; row < matrix.rows; ++row) {
    const int64_t end = offsets.integer("an offset", row + 1 == matrix.rows ? count : std::ssize(matrix.cells), count);
    while (std::ssize(matrix.cells) < end)
      matrix.cells.push_back({row, static_cast<int32_t>(lines.integer("a column", 0, matrix.columns - 1)), 1});
  }
  lines.require_end_of_line();
  if (lines.next_line()) lines.refuse("it follows the columns; expected the end of the file");
  matrix.put_in_order();
  return matrix;
}

std::optional<SparseFile> read_if_sparse(const std::string& path) {
  if (system::status_of(path).kind != system::FileKind::kRegular) return {};
  const MappedFile file(path);
  const Reader read = reader_for(file);
  return read != nullptr ? std::optional(read(file)) : std::nullopt;
}

SparseFile read_sparse_file(const std::string& path) {
  const MappedFile file(path);
  const Reader read = reader_for(file);
  if (read == nullptr) file.refuse("it is not a Matrix Market or smtx file");
  return read(file);
}

}  // namespace kernlet::files
