#include "core/files/imatrix.hpp"

#include <cmath>
#include <cstring>

#include "core/files/gguf.hpp"
#include "core/files/json_text.hpp"

namespace kernlet::files {
namespace {

constexpr const char* kNotAnImatrix = "it is not an importance file of llama-imatrix";

void add_sums(const MappedFile& file, std::string_view name, std::span<const std::byte> bytes, Imatrix& all) {
  if (!is_utf8(name) || bytes.empty()) file.refuse("{}, or is damaged", kNotAnImatrix);
  std::vector<float> sums(bytes.size() / sizeof(float));
  std::memcpy(sums.data(), bytes.data(), bytes.size());
  if (!std::ranges::all_of(sums, [](float sum) { return std::isfinite(sum) && sum >= 0; }))
    file.refuse("the importance of \"{}\" has a value that is negative, NaN or infinite", name);
  if (!all.emplace(name, std::move(sums)).second) file.refuse("it has \"{}\" twice", name);
}

Imatrix read_as_gguf(const MappedFile& file) {
  constexpr std::string_view kSums = ".in_sum2";
  Imatrix all;
  for (const auto& [name, tensor] : read_gguf(file).tensors) {
    if (!name.ends_with(kSums)) continue;
    if (tensor.type != "F32") file.refuse("tensor \"{}\" is {}; expected F32", name, tensor.type);
    add_sums(file, std::string_view(name).substr(0, name.size() - kSums.size()), tensor.bytes, all);
  }
  return all;
}

// A count of entries, and for each: its name's length, the name, a number of calls, a count of f32, and those. What
// follows them tells of the text.
Imatrix read_as_records(const MappedFile& file) {
  std::span<const std::byte> rest = file.bytes();
  const auto take = [&](uint64_t bytes) {
    if (bytes > rest.size()) file.refuse("{}, or is cut short", kNotAnImatrix);
    return std::exchange(rest, rest.subspan(bytes)).first(bytes);
  };
  const auto count = [&] {
    uint32_t number = 0;
    std::memcpy(&number, take(sizeof(number)).data(), sizeof(number));
    return uint64_t{number};
  };
  Imatrix all;
  for (uint64_t left = count(); left > 0; --left) {
    const std::span<const std::byte> name = take(count());
    count();
    add_sums(file, {reinterpret_cast<const char*>(name.data()), name.size()}, take(count() * sizeof(float)), all);
  }
  return all;
}

}  // namespace

Imatrix read_imatrix(const MappedFile& file) {
  Imatrix all = is_gguf(file) ? read_as_gguf(file) : read_as_records(file);
  if (all.empty()) file.refuse("{}, or has no entries", kNotAnImatrix);
  return all;
}

}  // namespace kernlet::files
