#include "core/files/safetensors.hpp"

#include <bit>
#include <cstring>

#include "core/files/json_input.hpp"
#include "core/files/limits.hpp"

namespace kernlet::files {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";

StoredTensor read_entry(const MappedFile& file, const std::string& name, const nlohmann::json& entry,
                        std::span<const std::byte> data) {
  const std::string type = string_in(entry, "dtype");
  const auto shape = sizes_in(entry, "shape");
  const auto offsets = sizes_in(entry, "data_offsets");
  if (type.empty() || !shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    file.refuse("tensor \"{}\" lacks a valid dtype, shape or data_offsets", name);
  }
  if (type_bits(type) == 0) file.refuse("tensor \"{}\" has the unknown type {}", name, type);
  const auto bits = checked_size(*shape, type_bits(type));
  if (!bits) file.refuse("tensor \"{}\" has shape {}, which is too large", name, shape_text(*shape));
  const int64_t bytes = offsets->back() - offsets->front();
  if (*bits != 8 * bytes) {
    file.refuse("tensor \"{}\" has {} bytes, which does not match {} of shape {}", name, bytes, type,
                shape_text(*shape));
  }
  if (offsets->back() > std::ssize(data)) {
    file.refuse("it is cut short, or damaged: tensor \"{}\" ends {} bytes past the end", name,
                offsets->back() - std::ssize(data));
  }
  return {type, *shape, data.subspan(offsets->front(), bytes), file};
}

class SafetensorsWriter final : public TensorWriter {
 public:
  SafetensorsWriter(OutputFile& file, std::vector<PlannedTensor> tensors, std::map<std::string, std::string> metadata)
      : TensorWriter(file), metadata_(std::move(metadata)) {
    // Widest types first, which keeps every tensor aligned without gaps. Text follows in the order that it comes.
    std::ranges::sort(tensors, {}, [](const PlannedTensor& tensor) {
      return std::pair(-type_bits(tensor.type), std::string_view(tensor.name));
    });
    for (const PlannedTensor& tensor : tensors) {
      if (tensor.name == kMetadataKey) fail(KL_INVALID, "safetensors cannot hold a tensor named \"{}\"", tensor.name);
      place(tensor.name, tensor.is_text ? 0 : element_count(tensor.shape) * type_bits(tensor.type) / 8);
      // Until it is written, text takes room in the header for the longest numbers.
      if (tensor.is_text) slots.at(tensor.name) = {kLargestSize, 2 * kLargestSize};
    }
    tensors_ = std::move(tensors);
    data_start = round_up<int64_t>(kLengthBytes + std::ssize(json()), 8);
  }

  void append(const std::string& name, std::span<const std::byte> bytes) override {
    if (slots.at(name).begin == kLargestSize) {
      slots.erase(name);
      place(name, std::ssize(bytes));
    }
    TensorWriter::append(name, bytes);
  }

 private:
  [[nodiscard]] std::string json() const {
    nlohmann::json header = nlohmann::json::object();
    if (!metadata_.empty()) header[kMetadataKey] = metadata_;
    for (const PlannedTensor& tensor : tensors_) {
      const Slot& slot = slots.at(tensor.name);
      header[tensor.name] = {{"dtype", tensor.type},
                             {"shape", tensor.is_text ? Shape{slot.end - slot.begin} : tensor.shape},
                             {"data_offsets", {slot.begin, slot.end}}};
    }
    return header.dump();
  }

  [[nodiscard]] std::string header() const override {
    const uint64_t length = data_start - kLengthBytes;
    std::string text = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json();
    text.resize(data_start, ' ');
    return text;
  }

  std::vector<PlannedTensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace

bool is_safetensors(const MappedFile& file) {
  return file.text().size() > kLengthBytes && file.text()[kLengthBytes] == '{';
}

TensorFile read_safetensors(const MappedFile& file) {
  uint64_t length = 0;
  std::memcpy(&length, file.bytes().data(), kLengthBytes);
  if (length > kLargestHeader) file.refuse("its header claims {} bytes, and the limit is {}", length, kLargestHeader);
  if (length > file.bytes().size() - kLengthBytes) file.refuse("it is cut short inside its header");
  const nlohmann::json header = parse_object(file, "its header", file.text().substr(kLengthBytes, length));

  TensorFile result{file.path(), "safetensors", {file}};
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) {
      result.add(name, read_entry(file, name, entry, file.bytes().subspan(kLengthBytes + length)));
      continue;
    }
    if (!entry.is_object() && !entry.is_null()) file.refuse("its metadata is not a JSON object");
    for (const auto& [key, value] : entry.items()) {
      if (!value.is_string()) file.refuse("its metadata \"{}\" is not a string", key);
      result.metadata[key] = value.get<std::string>();
    }
  }
  result.refuse_overlaps();
  return result;
}

std::unique_ptr<TensorWriter> safetensors_writer(OutputFile& file, std::vector<PlannedTensor> tensors,
                                                 std::map<std::string, std::string> metadata) {
  return std::make_unique<SafetensorsWriter>(file, std::move(tensors), std::move(metadata));
}

}  // namespace kernlet::files
