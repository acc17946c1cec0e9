// The lines and words of a text file, however it was saved.
#pragma once

#include "core/base/text.hpp"
#include "core/files/mapped_file.hpp"

namespace kernlet::files {

class TextLines {
 public:
  TextLines(const MappedFile& file, std::string_view separators)
      : file_(&file), separators_(separators), rest_(file.text()) {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
  }

  // Moves to the next line that has a word. False at the end.
  bool next_line() {
    for (line_ = {}; line_.empty() && !rest_.empty(); ++number_) {
      line_ = rest_.substr(
          0, std::ranges::find_if(rest_, [](char each) { return each == '\n' || each == '\r'; }) - rest_.begin());
      rest_.remove_prefix(line_.size());
      rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : rest_.empty() ? 0 : 1);
      skip_separators();
    }
    return has_word();
  }

  [[nodiscard]] bool has_word() const { return !line_.empty(); }
  [[nodiscard]] std::string_view rest_of_line() const { return line_; }
  [[nodiscard]] int64_t bytes_left() const { return std::ssize(line_) + std::ssize(rest_); }

  [[nodiscard]] int64_t words_left() const {
    TextLines ahead = *this;
    int64_t count = 0;
    for (; ahead.has_word(); ahead.word("")) ++count;
    return count;
  }

  // `what` is such as "a row".
  std::string_view word(const char* what) {
    if (!has_word()) refuse("it ends early; expected {}", what);
    const std::string_view found = line_.substr(0, line_.find_first_of(separators_));
    line_.remove_prefix(found.size());
    skip_separators();
    return found;
  }

  int64_t integer(const char* what, int64_t lowest, int64_t highest) {
    const std::string_view text = word(what);
    const std::optional value = parse_number<int64_t>(without_plus(text));
    if (!value || *value < lowest || *value > highest)
      refuse("it has \"{}\"; expected {} from {} to {}", shown(text), what, lowest, highest);
    return *value;
  }

  void require_end_of_line() const {
    if (has_word()) refuse("it has \"{}\"; expected the end of the line", shown(line_));
  }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) const {
    file_->refuse("line {}: {}", std::max<int64_t>(number_, 1),
                  format_arguments(pattern, fmt::make_format_args(arguments...)));
  }

  static std::string shown(std::string_view text) { return printable(text.substr(0, 40)); }
  static std::string_view without_plus(std::string_view text) {
    return text.substr(text.starts_with('+') && !text.starts_with("+-") ? 1 : 0);
  }

 private:
  void skip_separators() { line_.remove_prefix(std::min(line_.find_first_not_of(separators_), line_.size())); }

  const MappedFile* file_;
  std::string_view separators_;
  std::string_view rest_;
  std::string_view line_;
  int64_t number_ = 0;
};

}  // namespace kernlet::files
