// NIST's Matrix Market format: a banner, comments, the sizes, and then entries or a whole array by columns.
#include <cmath>

#include "core/files/sparse_file.hpp"
#include "core/files/text_lines.hpp"

namespace kernlet::files {
namespace {

class MarketReader {
 public:
  explicit MarketReader(const MappedFile& file) : lines_(file, " \t"), matrix_{"mtx", file.text().size()} {}

  SparseFile read() && {
    read_banner();
    read_sizes();
    if (is_array_) {
      read_array();
    } else {
      read_entries();
    }
    if (lines_.has_word() || next_data())
      lines_.refuse("it follows the last of the header's {} entries", matrix_.stored_entries);
    matrix_.put_in_order();
    if (mirror_ != 0) add_mirror_image();
    return std::move(matrix_);
  }

 private:
  using Cell = SparseFile::Cell;

  std::string choice(const char* what, const std::vector<std::string>& known) {
    const std::string word = lower_case(lines_.word(what));
    if (std::ranges::count(known, word) == 0)
      lines_.refuse("it has \"{}\"; expected {}: {}", TextLines::shown(word), what, join(known, ", "));
    return word;
  }

  void read_banner() {
    lines_.next_line();
    choice("the banner", {"%%matrixmarket", "%matrixmarket"});
    choice("an object", {"matrix"});
    is_array_ = choice("a format", {"coordinate", "array"}) == "array";
    matrix_.field = choice("a field", {"real", "double", "integer", "unsigned-integer", "pattern"});
    matrix_.symmetry = choice("a symmetry", {"general", "symmetric", "skew-symmetric"});
    lines_.require_end_of_line();
    if (matrix_.field == "double") matrix_.field = "real";
    mirror_ = matrix_.symmetry == "general" ? 0 : matrix_.symmetry == "symmetric" ? 1 : -1;
    if (matrix_.field == "pattern" && (is_array_ || mirror_ < 0))
      lines_.refuse("a pattern cannot be {}", is_array_ ? "an array" : "skew-symmetric");
    // SciPy means the mirror image modulo the width of a type that the file does not name.
    if (matrix_.field == "unsigned-integer" && mirror_ < 0) lines_.refuse("unsigned integers cannot be skew-symmetric");
  }

  bool next_data() {
    while (lines_.next_line() && lines_.rest_of_line().starts_with('%')) {
    }
    return lines_.has_word();
  }

  void read_sizes() {
    next_data();
    const int64_t rows = matrix_.rows = lines_.integer("a number of rows", 0, INT32_MAX);
    const int64_t columns = matrix_.columns = lines_.integer("a number of columns", 0, INT32_MAX);
    if (mirror_ != 0 && rows != columns)
      lines_.refuse("it has {} x {}; a {} matrix is square", rows, columns, matrix_.symmetry);
    const int64_t count = matrix_.stored_entries = !is_array_     ? lines_.integer("a number of entries", 0, INT64_MAX)
                                                   : mirror_ == 0 ? rows * columns
                                                                  : rows * (rows + mirror_) / 2;
    lines_.require_end_of_line();
    // A digit and a separator for each word.
    if (count > (lines_.bytes_left() + 1) / (is_array_ ? 2 : 4))
      lines_.refuse("it claims {} entries, and only {} bytes follow", count, lines_.bytes_left());
  }

  double read_value() {
    constexpr int64_t kLargestExact = int64_t{1} << 53;
    if (matrix_.field == "pattern") return 1;
    const std::string_view word = lines_.word("a value");
    std::string text(TextLines::without_plus(word));
    std::ranges::replace_if(text, [](char each) { return each == 'D' || each == 'd' || each == 'E'; }, 'e');
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const bool underflows =
        error == std::errc::result_out_of_range && text.find("e-") != std::string::npos && text.size() < 300;
    if (end != text.data() + text.size() || (error != std::errc{} && !underflows))
      lines_.refuse("it has \"{}\"; expected a number that f64 holds", TextLines::shown(word));
    if (matrix_.field.ends_with("integer") && (value != std::trunc(value) || std::abs(value) >= kLargestExact))
      lines_.refuse("it has \"{}\"; expected an integer of less than 2^53", TextLines::shown(word));
    if (matrix_.field == "unsigned-integer" && value < 0)
      lines_.refuse("it has \"{}\"; expected an unsigned integer", TextLines::shown(word));
    return value;
  }

  void require_entry(int64_t index) {
    if (!lines_.has_word() && !next_data())
      lines_.refuse("the file ends after {} of the header's {} entries", index, matrix_.stored_entries);
  }

  // Its zeros are no entries.
  void read_array() {
    int64_t index = 0;
    for (int32_t column = 0; index < matrix_.stored_entries; ++column) {
      for (int32_t row = mirror_ == 0 ? 0 : mirror_ > 0 ? column : column + 1; row < matrix_.rows; ++row) {
        require_entry(index++);
        if (const double value = read_value(); value != 0) matrix_.cells.push_back({row, column, value});
      }
    }
  }

  Cell read_entry(int64_t index) {
    require_entry(index);
    const auto row = static_cast<int32_t>(lines_.integer("a row", 1, matrix_.rows) - 1);
    const auto column = static_cast<int32_t>(lines_.integer("a column", 1, matrix_.columns) - 1);
    const Cell cell{row, column, read_value()};
    lines_.require_end_of_line();
    if (mirror_ < 0 && row == column && cell.value != 0)
      lines_.refuse("it is on the diagonal, where a skew-symmetric matrix has zeros");
    return cell;
  }

  void read_entries() {
    before_entries_ = lines_;
    matrix_.cells.reserve(matrix_.stored_entries);
    for (int64_t index = 0; index < matrix_.stored_entries; ++index) matrix_.cells.push_back(read_entry(index));
  }

  // Either half may hold an entry. If both do, nothing says whether they are one entry or two.
  void add_mirror_image() {
    std::vector<Cell>& cells = matrix_.cells;
    const size_t stored = cells.size();
    for (size_t i = 0; i < stored; ++i) {
      const Cell image{cells[i].column, cells[i].row, mirror_ * cells[i].value};
      if (image.row == image.column) continue;
      const auto place = [](const Cell& cell) { return std::pair(cell.row, cell.column); };
      if (image.row > image.column &&
          std::ranges::binary_search(std::span(cells).first(stored), place(image), {}, place))
        refuse_pair(cells[i]);
      cells.push_back(image);
    }
    matrix_.put_in_order();
  }

  [[noreturn]] void refuse_pair(const Cell& upper) {
    lines_ = before_entries_;
    for (Cell cell{}; cell.row != upper.row || cell.column != upper.column;) cell = read_entry(0);
    lines_.refuse(
        "it has row {} and column {}, and another line has their mirror image; a {} file holds one of the two",
        upper.row + 1, upper.column + 1, matrix_.symmetry);
  }

  TextLines lines_;
  TextLines before_entries_ = lines_;
  SparseFile matrix_;
  bool is_array_ = false;
  int mirror_ = 0;  // The factor for an entry's mirror image.
};

}  // namespace

SparseFile read_matrix_market(const MappedFile& file) { return MarketReader(file).read(); }

}  // namespace kernlet::files
