#include "core/files/npy.hpp"

#include <cctype>
#include <cstring>

#include "core/base/text.hpp"
#include "core/files/json_input.hpp"

namespace kernlet::files {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kLongestDictionary = kLargestNpyHeader - kNpyMagic.size() - 6;
constexpr size_t kMostNpyAxes = 64;

// The header is a Python literal that differs from JSON only in its quotes, tuples, capitals and trailing commas.
// Python 2 also put an L after numbers.
std::string header_as_json(std::string_view header) {
  std::string json;
  bool quoted = false;
  for (const char character : header) {
    if (character == '\'' || character == '"') {
      quoted = !quoted;
      json += '"';
    } else if (quoted) {
      json += character;
    } else if (character == ')' || character == ']' || character == '}') {
      if (json.ends_with(',')) json.pop_back();
      json += character == ')' ? ']' : character;
    } else if (character != 'L' && std::isspace(static_cast<unsigned char>(character)) == 0) {
      json += character == '(' ? '[' : static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
    }
  }
  return json;
}

// "<f4" gives "F32". Empty for a type that is not a plain number.
std::string type_described_by(const std::string& description) {
  if (description.size() != 3 || std::string_view("<>|=").find(description[0]) == std::string_view::npos) return "";
  if (description.ends_with("b1")) return "BOOL";
  const size_t kind = std::string_view("fiu").find(description[1]);
  const std::string type =
      kind == std::string_view::npos ? "" : formatted("{}{}", "FIU"[kind], (description[2] - '0') * 8);
  return type_bits(type) != 0 ? type : "";
}

class NpyWriter final : public TensorWriter {
 public:
  NpyWriter(OutputFile& file, const PlannedTensor& tensor)
      : TensorWriter(file), header_(npy_header(tensor.type, tensor.shape)) {
    data_start = std::ssize(header_);
    place(tensor.name, element_count(tensor.shape) * (type_bits(tensor.type) / 8));
  }

 private:
  [[nodiscard]] std::string header() const override { return header_; }

  std::string header_;
};

}  // namespace

bool is_npy(const MappedFile& file) { return file.text().starts_with(kNpyMagic); }

Bytes NpyHeader::reordered(std::span<const std::byte> data) const {
  const size_t size = type_bits(type) / 8;
  Bytes result(data.size());
  for (size_t from = 0; from < result.size() / size; ++from) {
    size_t to = from;
    if (is_fortran) {  // The first axis varies fastest.
      to = 0;
      size_t rest = from;
      for (const int64_t extent : shape) {
        to = to * extent + rest % extent;
        rest /= extent;
      }
    }
    for (size_t byte = 0; byte < size; ++byte) {
      result[to * size + byte] = data[from * size + (is_big_endian ? size - 1 - byte : byte)];
    }
  }
  return result;
}

NpyHeader read_npy_header(const MappedFile& file) {
  std::string_view rest = file.text().substr(kNpyMagic.size());
  const auto take = [&](size_t bytes) {
    if (bytes > rest.size()) file.refuse("it is cut short inside its header");
    return std::exchange(rest, rest.substr(bytes)).substr(0, bytes);
  };
  const int version = take(2)[0] & 0xFF;
  if (version < 1 || version > 3) file.refuse("it has npy version {}; expected 1 to 3", version);
  const std::string_view length_field = take(version == 1 ? 2 : 4);
  uint32_t length = 0;
  std::memcpy(&length, length_field.data(), length_field.size());
  if (length > kLongestDictionary)
    file.refuse("its header claims {} bytes, and the limit is {}", length, kLongestDictionary);

  const nlohmann::json header = parse_object(file, "its header", header_as_json(take(length)));
  const std::string description = string_in(header, "descr");
  const auto shape = sizes_in(header, "shape");
  const auto order = header.find("fortran_order");
  if (!shape || order == header.end() || !order->is_boolean()) {
    file.refuse("its header lacks a valid shape or fortran_order");
  }
  const std::string type = type_described_by(description);
  if (type.empty()) {
    file.refuse("its elements ({}) are not plain numbers", description.empty() ? "records" : description);
  }
  if (shape->size() > kMostNpyAxes) file.refuse("it has {} axes, and NumPy allows {}", shape->size(), kMostNpyAxes);
  if (!checked_size(*shape, type_bits(type) / 8)) file.refuse("its shape {} is too large", shape_text(*shape));
  return {type, *shape, order->get<bool>(), description[0] == '>', std::ssize(file.text()) - std::ssize(rest)};
}

TensorFile read_npy(const MappedFile& file) {
  const NpyHeader header = read_npy_header(file);
  StoredTensor stored{header.type, header.shape, file.bytes().subspan(header.bytes), file};
  const int64_t bytes = element_count(header.shape) * (type_bits(header.type) / 8);
  if (bytes != std::ssize(stored.bytes)) {
    file.refuse("{}: {} of shape {} takes {} bytes, and it has {}",
                bytes > std::ssize(stored.bytes) ? "it is cut short" : "it has more than one array's data", header.type,
                shape_text(header.shape), bytes, stored.bytes.size());
  }

  TensorFile result{file.path(), "npy", {file}};
  if (header.needs_reordering()) {
    result.converted = std::make_shared<Bytes>(header.reordered(stored.bytes));
    stored.bytes = *result.converted;
  }
  result.add(kNpyTensorName, stored);
  return result;
}

std::string npy_header(const std::string& type, const Shape& shape) {
  if (type != "F32" && type != "F64" && type != "F16") fail(KL_INVALID, "npy has no type {}", lower_case(type));
  std::string extents;
  for (const int64_t extent : shape) extents += formatted("{}, ", extent);
  std::string text =
      formatted("{{'descr': '<f{}', 'fortran_order': False, 'shape': ({}), }}", type_bits(type) / 8, extents);
  constexpr size_t kPrefix = kNpyMagic.size() + 4;
  text.resize(round_up<size_t>(kPrefix + text.size() + 1, 64) - kPrefix - 1, ' ');
  text += '\n';
  return std::string(kNpyMagic) + '\1' + '\0' + static_cast<char>(text.size() & 0xFF) +
         static_cast<char>(text.size() >> 8) + text;
}

std::unique_ptr<TensorWriter> npy_writer(OutputFile& file, const PlannedTensor& tensor) {
  return std::make_unique<NpyWriter>(file, tensor);
}

void write_npy(OutputFile& file, const HostArray& array) {
  NpyWriter writer(file, {kNpyTensorName, type_of(array.dtype), array.shape});
  writer.append(kNpyTensorName, array.bytes);
  writer.finish();
  file.commit();
}

}  // namespace kernlet::files
