#include "core/files/json_input.hpp"

#include <set>

#include "core/files/json_text.hpp"
#include "core/files/limits.hpp"

namespace kernlet::files {
namespace {

using Json = nlohmann::json;

// A first pass that builds nothing. The library's own filtering parser takes quadratic time on a large object.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  Inspector(const MappedFile& file, const std::string& what, std::string_view text)
      : file_(file), what_(what), text_(text) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) file_.refuse("{} has the key \"{}\" twice", what_, name);
    if (keys_.back().size() > kMostEntries)
      file_.refuse("{} has more than the limit of {} entries", what_, kMostEntries);
    return true;
  }
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    const std::string_view before = text_.substr(0, position - 1);
    file_.refuse("{} is not valid JSON at line {}, column {}", what_, 1 + std::ranges::count(before, '\n'),
                 before.size() - before.rfind('\n'));
  }

 private:
  bool count() {
    if (++values_ > kMostJsonValues) file_.refuse("{} has more than the limit of {} values", what_, kMostJsonValues);
    return true;
  }
  bool open() {
    if (keys_.size() == kDeepestNesting) file_.refuse("{} is nested more than {} deep", what_, kDeepestNesting);
    keys_.emplace_back();
    return count();
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  const MappedFile& file_;
  const std::string& what_;
  std::string_view text_;
  std::vector<std::set<std::string>> keys_;
  uint64_t values_ = 0;
};

}  // namespace

void refuse_large_json(const MappedFile& file, const std::string& what, std::string_view text) {
  if (text.size() > kLargestHeader)
    file.refuse("{} has {} bytes, and the limit is {}", what, text.size(), kLargestHeader);
}

Json parse_object(const MappedFile& file, const std::string& what, std::string_view text) {
  refuse_large_json(file, what, text);
  if (text.empty()) file.refuse("{} is empty", what);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) file.refuse("{} is UTF-16; save it as UTF-8", what);
  if (text.starts_with("version https://git-lfs")) file.refuse("{} is a Git LFS pointer; run git lfs pull", what);
  Inspector inspector(file, what, text);
  Json::sax_parse(text, &inspector);
  Json object = Json::parse(text);
  if (!object.is_object()) file.refuse("{} is not a JSON object", what);
  return object;
}

std::optional<Shape> sizes_in(const Json& object, const char* key) {
  const auto found = object.find(key);
  if (found == object.end() || !found->is_array()) return std::nullopt;
  Shape sizes;
  for (const Json& size : *found) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > kLargestSize) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

std::string string_in(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string exact_json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_utf8(std::string_view text) {
  return exact_json_string(text) == Json(text).dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace kernlet::files
