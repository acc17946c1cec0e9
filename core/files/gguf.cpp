#include "core/files/gguf.hpp"

#include <bit>
#include <cmath>
#include <set>

#include "core/files/json_text.hpp"
#include "core/files/limits.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kGgufMagic = "GGUF";
constexpr uint32_t kMostGgufAxes = 4;
constexpr uint32_t kDefaultAlignment = 32;
constexpr uint32_t kLargestAlignment = 1 << 20;
constexpr std::string_view kFileTypeKey = "general.file_type";
constexpr std::string_view kVersionKey = "general.quantization_version";

enum ValueType : uint8_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64,
  kValueTypes
};
constexpr int kValueBytes[kValueTypes] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

template <class T>
T take_number(std::string_view& bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  bytes.remove_prefix(sizeof(T));
  return value;
}

class HeaderReader {
 public:
  explicit HeaderReader(const MappedFile& file) : file_(file) {}

  [[nodiscard]] uint64_t position() const { return position_; }

  std::string_view take(uint64_t count, uint64_t size = 1) {
    if (count > (kLargestHeader - position_) / size)
      file_.refuse("its header passes the limit of {} bytes", kLargestHeader);
    if (count * size > file_.text().size() - position_) file_.refuse("it is cut short inside its header");
    position_ += count * size;
    return file_.text().substr(position_ - count * size, count * size);
  }

  template <class T>
  T number() {
    std::string_view bytes = take(sizeof(T));
    return take_number<T>(bytes);
  }

  uint64_t count_of(const char* things) {
    const auto count = number<uint64_t>();
    if (count > kMostEntries) file_.refuse("it claims {} {}, and the limit is {}", count, things, kMostEntries);
    return count;
  }

  std::string name() {
    const std::string_view text = take(number<uint64_t>());
    if (!is_utf8(text)) file_.refuse("the name \"{}\" is not UTF-8", text.substr(0, 200));
    return std::string(text);
  }

  GgufValue value() {
    GgufValue value{name(), number<uint32_t>(), {}};
    const uint64_t start = position_;
    const uint32_t type = value.type == kArray ? number<uint32_t>() : value.type;
    if (type == kArray) file_.refuse("its metadata \"{}\" is an array of arrays", value.key);
    if (type >= kValueTypes) file_.refuse("its metadata \"{}\" has the unknown type {}", value.key, type);
    const uint64_t count = value.type == kArray ? number<uint64_t>() : 1;
    if (type != kString) take(count, kValueBytes[type]);
    for (uint64_t i = 0; type == kString && i < count; ++i) take(number<uint64_t>());
    value.bytes = file_.text().substr(start, position_ - start);
    return value;
  }

 private:
  const MappedFile& file_;
  uint64_t position_ = 0;
};

struct Record {
  std::string name;
  Shape shape;
  uint32_t type_id;
  uint64_t offset;
};

Record read_record(const MappedFile& file, HeaderReader& header) {
  Record record{header.name(), {}, 0, 0};
  const auto rank = header.number<uint32_t>();
  if (rank > kMostGgufAxes)
    file.refuse("tensor \"{}\" has {} axes, and GGUF allows {}", record.name, rank, kMostGgufAxes);
  for (uint32_t axis = 0; axis < rank; ++axis) record.shape.insert(record.shape.begin(), header.number<int64_t>());
  record.type_id = header.number<uint32_t>();
  record.offset = header.number<uint64_t>();
  return record;
}

// A tensor of an unknown type is taken to reach the next one. `offsets` has those of all, and the data's end.
StoredTensor locate(const MappedFile& file, const Record& record, uint64_t data_start, uint32_t alignment,
                    const std::set<uint64_t>& offsets) {
  const auto& [name, shape, type_id, offset] = record;
  const GgufType* type = gguf_type_numbered(type_id);
  std::optional<int64_t> bytes;
  if (type != nullptr) {
    bytes = type->bytes_of(shape);
  } else if (checked_size(shape, 8)) {
    const auto next = offsets.upper_bound(offset);
    const uint64_t room = next != offsets.end() ? std::min<uint64_t>(*next - offset, kLargestSize) : 1;
    bytes = element_count(shape) == 0 ? 0 : room;
  }
  if (!bytes) {
    file.refuse("tensor \"{}\" has shape {}, {}", name, shape_text(shape),
                type != nullptr && checked_size(shape, 8)
                    ? formatted("whose rows are not whole blocks of {}", type->name)
                    : "which is negative or too large");
  }
  const uint64_t size = file.bytes().size();
  if (offset > kLargestSize || (*bytes > 0 && data_start + offset + *bytes > size)) {
    file.refuse("it is cut short, or damaged: tensor \"{}\" has {} bytes at offset {} of the data, which ends at {}",
                name, *bytes, offset, size - std::min(size, data_start));
  }
  if (offset % alignment != 0)
    file.refuse("tensor \"{}\" has offset {}, which is not aligned to {}", name, offset, alignment);
  return {type != nullptr ? type->name : formatted("TYPE_{}", type_id), shape,
          file.bytes().subspan(std::min(data_start + offset, size), *bytes), file};
}

template <class T>
std::string take_json(std::string_view& bytes) {
  const T value = take_number<T>(bytes);
  return std::isfinite(static_cast<double>(value)) ? formatted("{}", +value) : "null";
}

std::string take_json(std::string_view& bytes, uint32_t type) {
  if (type == kBool) return take_number<uint8_t>(bytes) != 0 ? "true" : "false";
  if (type == kString) {
    const auto length = take_number<uint64_t>(bytes);
    return exact_json_string(std::exchange(bytes, bytes.substr(length)).substr(0, length));
  }
  constexpr std::string (*kNumbers[kValueTypes])(std::string_view&) = {take_json<uint8_t>,
                                                                       take_json<int8_t>,
                                                                       take_json<uint16_t>,
                                                                       take_json<int16_t>,
                                                                       take_json<uint32_t>,
                                                                       take_json<int32_t>,
                                                                       take_json<float>,
                                                                       nullptr,
                                                                       nullptr,
                                                                       nullptr,
                                                                       take_json<uint64_t>,
                                                                       take_json<int64_t>,
                                                                       take_json<double>};
  return kNumbers[type](bytes);
}

class GgufWriter final : public TensorWriter {
 public:
  GgufWriter(OutputFile& file, const std::vector<PlannedTensor>& tensors, const TensorFile& source, int file_type)
      : TensorWriter(file), header_(kGgufMagic) {
    constexpr uint32_t kVersion = 3;
    constexpr uint32_t kQuantizationVersion = 2;
    std::vector<GgufValue> kept = source.gguf_metadata;
    std::erase_if(kept, [](const GgufValue& value) { return value.key == kFileTypeKey || value.key == kVersionKey; });
    put(kVersion);
    put<uint64_t>(tensors.size());
    put<uint64_t>(kept.size() + 2);
    for (const GgufValue& value : kept) {
      put_name(value.key);
      put(value.type);
      header_ += value.bytes;
    }
    put_entry(kFileTypeKey, file_type);
    put_entry(kVersionKey, kQuantizationVersion);

    const int64_t alignment = gguf_alignment(source);
    for (const PlannedTensor& tensor : tensors) {
      const GgufType& type = *gguf_type_named(tensor.type);
      put_name(tensor.name);
      put<uint32_t>(tensor.shape.size());
      std::for_each(tensor.shape.rbegin(), tensor.shape.rend(), [&](int64_t extent) { put(extent); });
      put(type.id);
      put(place(tensor.name, type.bytes_of(tensor.shape).value_or(0), alignment));
    }
    data_start = round_up<int64_t>(std::ssize(header_), alignment);
  }

 private:
  [[nodiscard]] std::string header() const override { return header_; }

  template <class T>
  void put(T value) {
    header_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  void put_name(std::string_view name) {
    put<uint64_t>(name.size());
    header_ += name;
  }
  void put_entry(std::string_view key, uint32_t value) {
    put_name(key);
    put<uint32_t>(kU32);
    put(value);
  }

  std::string header_;
};

}  // namespace

uint32_t gguf_alignment(const TensorFile& file) {
  const auto found = std::ranges::find(file.gguf_metadata, "general.alignment", &GgufValue::key);
  if (found == file.gguf_metadata.end()) return kDefaultAlignment;
  std::string_view bytes = found->bytes;
  const uint32_t alignment = found->type == kU32 ? take_number<uint32_t>(bytes) : 0;
  if (!std::has_single_bit(alignment) || alignment > kLargestAlignment) {
    file.refuse("general.alignment is {}; expected a u32 power of two up to {}", gguf_json(*found, 4),
                kLargestAlignment);
  }
  return alignment;
}

bool is_gguf(const MappedFile& file) { return file.text().starts_with(kGgufMagic); }

TensorFile read_gguf(const MappedFile& file) {
  HeaderReader header(file);
  header.take(kGgufMagic.size());
  const auto version = header.number<uint32_t>();
  if (version != 0 && (version & 0xFFFF) == 0) file.refuse("it is a big-endian GGUF file; convert it to little-endian");
  if (version != 2 && version != 3) file.refuse("it has GGUF version {}; expected 2 or 3", version);
  const uint64_t tensor_count = header.count_of("tensors");
  const uint64_t value_count = header.count_of("metadata entries");

  TensorFile result{file.path(), "gguf", {file}};
  std::set<std::string> keys;
  for (uint64_t i = 0; i < value_count; ++i) {
    const std::string& key = result.gguf_metadata.emplace_back(header.value()).key;
    if (!keys.insert(key).second) file.refuse("it has the metadata \"{}\" twice", key);
  }
  std::vector<Record> records;
  while (records.size() < tensor_count) records.push_back(read_record(file, header));
  const uint32_t alignment = gguf_alignment(result);
  const auto data_start = round_up<uint64_t>(header.position(), alignment);
  std::set<uint64_t> offsets = {file.bytes().size() - std::min<uint64_t>(file.bytes().size(), data_start)};
  for (const Record& record : records) offsets.insert(record.offset);
  for (const Record& record : records) result.add(record.name, locate(file, record, data_start, alignment, offsets));
  result.refuse_overlaps();
  return result;
}

std::string gguf_json(const GgufValue& value, uint64_t most) {
  std::string_view bytes = value.bytes;
  if (value.type != kArray) return take_json(bytes, value.type);
  const auto type = take_number<uint32_t>(bytes);
  const auto count = take_number<uint64_t>(bytes);
  if (count > most) return formatted("\"{} {}\"", count, type == kString ? "strings" : "values");
  std::string text = "[";
  for (uint64_t i = 0; i < count; ++i) text += (i == 0 ? "" : ", ") + take_json(bytes, type);
  return text + "]";
}

std::unique_ptr<TensorWriter> gguf_writer(OutputFile& file, const std::vector<PlannedTensor>& tensors,
                                          const TensorFile& source, int file_type) {
  return std::make_unique<GgufWriter>(file, tensors, source, file_type);
}

}  // namespace kernlet::files
