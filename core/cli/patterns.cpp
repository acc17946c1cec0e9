// Shell patterns for the names of tensors.
#include "core/cli/layers.hpp"

#ifndef _WIN32
#include <fnmatch.h>
#endif

namespace kernlet::cli {

#ifdef _WIN32

namespace {

// Takes one element that is not a star from the pattern, and says whether it matches.
bool take_element(std::string_view& pattern, char letter) {
  const bool is_negated = pattern.starts_with("[!") || pattern.starts_with("[^");
  const size_t start = is_negated ? 2 : 1;
  if (const size_t end = pattern.find(']', start + 1); pattern.front() == '[' && end != std::string_view::npos) {
    const std::string_view set = pattern.substr(start, end - start);
    pattern.remove_prefix(end + 1);
    for (size_t i = 0; i < set.size(); ++i) {
      const char low = set[i];
      if (i + 2 < set.size() && set[i + 1] == '-') i += 2;
      if (low <= letter && letter <= set[i]) return !is_negated;
    }
    return is_negated;
  }
  const bool is_escaped = pattern.size() > 1 && pattern.front() == '\\';
  const char wanted = pattern[is_escaped ? 1 : 0];
  pattern.remove_prefix(is_escaped ? 2 : 1);
  return wanted == letter || (wanted == '?' && !is_escaped);
}

}  // namespace

bool matches(const std::string& pattern, const std::string& name) {
  std::string_view rest = pattern;
  std::optional<std::pair<std::string_view, size_t>> after_star;  // Where to try again, a letter further on.
  for (size_t at = 0; at < name.size() || rest.starts_with('*');) {
    if (rest.starts_with('*')) {
      after_star.emplace(rest = rest.substr(1), at);
    } else if (!rest.empty() && take_element(rest, name[at])) {
      ++at;
    } else if (after_star) {
      rest = after_star->first;
      at = ++after_star->second;
    } else {
      return false;
    }
  }
  return rest.empty();
}

#else

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

#endif

}  // namespace kernlet::cli
