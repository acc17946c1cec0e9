// The JSON that describes a quantized or pruned tensor, stored as a tensor of bytes.
#pragma once

#include "core/files/json_input.hpp"
#include "core/files/model_config.hpp"
#include "core/files/tensor_file.hpp"

namespace kernlet::files {

class State {
 public:
  State(const std::string& key, const StoredTensor& tensor)
      : file_(tensor.file),
        what_(formatted("tensor \"{}\"", key)),
        json_(parse_object(file_, what_, {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()})) {}

  [[nodiscard]] const nlohmann::json& json() const { return json_; }
  // Null if it is absent.
  [[nodiscard]] nlohmann::json operator[](const char* field) const { return json_.value(field, nlohmann::json()); }

  void require(bool valid, const char* field) const {
    if (!valid) file_.refuse("{} lacks a valid {}", what_, field);
  }

  void require_known(std::span<const char* const> fields, int version) const {
    for (const auto& [field, value] : json_.items()) {
      if (std::ranges::count(fields, field) == 0 || integer("version", 1) != version)
        file_.refuse("{} was written by a newer kernlet, or is damaged; update kernlet", what_);
    }
  }

  [[nodiscard]] int32_t integer(const char* field, int32_t lowest) const {
    const nlohmann::json value = (*this)[field];
    require(value.is_number_integer() && value.get<double>() >= lowest && value.get<double>() <= INT32_MAX, field);
    return value.get<int32_t>();
  }

  [[nodiscard]] int32_t dtype(const char* field) const {
    const int32_t dtype = torch_dtype(string_in(json_, field));
    require(dtype != 0, field);
    return dtype;
  }

  [[nodiscard]] Shape shape() const {
    const auto shape = sizes_in(json_, "shape");
    require(shape && shape->size() <= KL_MAX_RANK && checked_size(*shape, 4), "shape");
    return shape.value_or(Shape{});
  }

 private:
  const MappedFile& file_;
  std::string what_;
  nlohmann::json json_;
};

}  // namespace kernlet::files
