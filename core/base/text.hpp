// Making text from outside safe to show, and taking text apart.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kernlet {

// Valid UTF-8 with no control characters: every other byte becomes \xNN.
std::string printable(std::string_view text);

// The printable text as a JSON string.
std::string json_string(std::string_view text);

std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);

// Drops empty fields.
std::vector<std::string> split(std::string_view text, char separator);

std::string join(const std::vector<std::string>& fields, std::string_view separator);

// Nothing unless the whole text is a decimal number that fits.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// What the operating system calls an errno value.
std::string system_message(int code);

}  // namespace kernlet
