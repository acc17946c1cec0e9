#include "core/base/text.hpp"

#include <algorithm>
#include <system_error>

#include "core/base/format.hpp"

namespace kernlet {
namespace {

// The bytes of the printable character that starts the text, or 0.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  const size_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (lead < 0xC0 || lead > 0xF4 || text.size() < length) return 0;
  unsigned point = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    point = point << 6 | (byte & 0x3F);
  }
  constexpr unsigned kFirstOfLength[] = {0, 0, 0xA0, 0x800, 0x10000};  // U+0080 to U+009F are controls.
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  return point >= kFirstOfLength[length] && point <= 0x10FFFF && !surrogate ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    result += length > 0 ? std::string(text.substr(0, length)) : formatted("\\x{:02x}", text[0] & 0xFF);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char character : printable(text)) {
    if (character == '"' || character == '\\') result += '\\';
    result += character;
  }
  return result + '"';
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> fields;
  while (!text.empty()) {
    const size_t length = std::min(text.find(separator), text.size());
    if (length > 0) fields.emplace_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return fields;
}

std::string join(const std::vector<std::string>& fields, std::string_view separator) {
  std::string result;
  for (size_t i = 0; i < fields.size(); ++i) result.append(i == 0 ? "" : separator).append(fields[i]);
  return result;
}

std::string system_message(int code) { return std::generic_category().message(code); }

}  // namespace kernlet
