#include "core/files/json_input.hpp"

#include <set>

namespace kernlet::files {
namespace {

using Json = nlohmann::json;

constexpr size_t kDeepestNesting = 16;

// A first pass that builds nothing. The library's own filtering parser takes quadratic time on a large object.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  Inspector(const MappedFile& file, const std::string& what) : file_(file), what_(what) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) file_.refuse("{} has the key \"{}\" twice", what_, name);
    return true;
  }
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    file_.refuse("{} is not valid JSON at byte {}", what_, position);
  }

 private:
  bool open() {
    if (keys_.size() == kDeepestNesting) file_.refuse("{} is nested more than {} deep", what_, kDeepestNesting);
    keys_.emplace_back();
    return true;
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  const MappedFile& file_;
  const std::string& what_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

Json parse_object(const MappedFile& file, const std::string& what, std::string_view text) {
  Inspector inspector(file, what);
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

}  // namespace kernlet::files
