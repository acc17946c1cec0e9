#include "core/files/safetensors.hpp"

#include <bit>
#include <cstring>

#include "core/files/json_input.hpp"

namespace kernlet::files {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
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
    file.refuse("it is cut short: tensor \"{}\" ends {} bytes past the end", name, offsets->back() - std::ssize(data));
  }
  return {type, *shape, data.subspan(offsets->front(), bytes)};
}

void refuse_overlaps(const TensorFile& result) {
  std::multimap<const std::byte*, const std::pair<const std::string, StoredTensor>*> by_start;
  for (const auto& entry : result.tensors) {
    if (!entry.second.bytes.empty()) by_start.emplace(entry.second.bytes.data(), &entry);
  }
  const std::pair<const std::string, StoredTensor>* previous = nullptr;
  for (const auto& [start, entry] : by_start) {
    if (previous != nullptr && start < previous->second.bytes.data() + previous->second.bytes.size()) {
      result.file.refuse("tensors \"{}\" and \"{}\" overlap", previous->first, entry->first);
    }
    previous = entry;
  }
}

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

  TensorFile result{file, "safetensors"};
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) {
      result.tensors[name] = read_entry(file, name, entry, file.bytes().subspan(kLengthBytes + length));
      continue;
    }
    if (!entry.is_object() && !entry.is_null()) file.refuse("its metadata is not a JSON object");
    for (const auto& [key, value] : entry.items()) {
      if (!value.is_string()) file.refuse("its metadata \"{}\" is not a string", key);
      result.metadata[key] = value.get<std::string>();
    }
  }
  refuse_overlaps(result);
  return result;
}

SafetensorsWriter::SafetensorsWriter(OutputFile& file, std::vector<PlannedTensor> tensors,
                                     std::map<std::string, std::string> metadata)
    : file_(file), metadata_(std::move(metadata)) {
  // Widest types first, which keeps every tensor aligned without gaps. Text follows in the order that it comes.
  std::ranges::sort(tensors, {}, [](const PlannedTensor& tensor) {
    return std::pair(-type_bits(tensor.type), std::string_view(tensor.name));
  });
  for (const PlannedTensor& tensor : tensors) {
    Entry entry{tensor, kLargestSize, kLargestSize};  // Text reserves room in the header for the longest numbers.
    if (tensor.is_text) {
      entry.tensor.shape = {kLargestSize};
    } else {
      entry.begin = data_bytes_;
      entry.end = data_bytes_ += element_count(tensor.shape) * type_bits(tensor.type) / 8;
    }
    if (!entries_.emplace(tensor.name, entry).second) {
      fail(KL_INVALID, "the output would have two tensors named \"{}\"", tensor.name);
    }
  }
  header_bytes_ = round_up<uint64_t>(header().size(), 8);
}

std::string SafetensorsWriter::header() const {
  nlohmann::json header = nlohmann::json::object();
  if (!metadata_.empty()) header[kMetadataKey] = metadata_;
  for (const auto& [name, entry] : entries_) {
    header[name] = {
        {"dtype", entry.tensor.type}, {"shape", entry.tensor.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  return header.dump();
}

void SafetensorsWriter::write(const std::string& name, std::span<const std::byte> bytes) {
  Entry& entry = entries_.at(name);
  if (entry.tensor.is_text) {
    entry.tensor.shape = {std::ssize(bytes)};
    entry.begin = data_bytes_;
    entry.end = data_bytes_ += std::ssize(bytes);
  }
  if (entry.written || std::ssize(bytes) != entry.end - entry.begin) {
    fail(KL_INTERNAL, "tensor \"{}\" is not as planned", name);
  }
  file_.write(kLengthBytes + header_bytes_ + entry.begin, bytes);
  entry.written = true;
}

uint64_t SafetensorsWriter::finish() {
  for (const auto& [name, entry] : entries_) {
    if (!entry.written) fail(KL_INTERNAL, "tensor \"{}\" was never written", name);
  }
  std::string text = header();
  text.resize(header_bytes_, ' ');
  file_.write(0, std::as_bytes(std::span(&header_bytes_, 1)));
  file_.write(kLengthBytes, text);
  file_.commit();
  return kLengthBytes + header_bytes_ + data_bytes_;
}

}  // namespace kernlet::files
