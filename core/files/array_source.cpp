#include "core/files/array_source.hpp"

#include "core/base/text.hpp"
#include "core/client/stream_bytes.hpp"
#include "core/files/limits.hpp"
#include "core/files/npy.hpp"
#include "core/files/safetensors.hpp"
#include "core/files/stream_segments.hpp"

namespace kernlet::files {
namespace {

using namespace std::string_view_literals;

// Files that hold arrays, but not as raw values.
constexpr std::pair<std::string_view, const char*> kContainers[] = {
    {"GGUF", "a GGUF file"},
    {"PK\x03\x04", "a zip archive, such as a NumPy .npz or a PyTorch .pt"},
    {"\x89HDF", "an HDF5 or NetCDF-4 file"},
    {"CDF\x01", "a NetCDF file"},
    {"CDF\x02", "a NetCDF file"},
    {"CDF\x05", "a NetCDF file"},
    {"GRIB", "a GRIB file"},
    {"SIMPLE  =", "a FITS file"},
    {"MATLAB ", "a MATLAB file"},
    {"II*\0"sv, "a TIFF image"},
    {"MM\0*"sv, "a TIFF image"},
    {"%%MatrixMarket", "a Matrix Market file"},
    {"\x1F\x8B\x08\0"sv, "compressed by gzip"},
    {"\x1F\x8B\x08\x08", "compressed by gzip"},
    {"\x28\xB5\x2F\xFD", "compressed by zstd"},
    {"version https://git-lfs", "a Git LFS pointer"}};

// Null if the bytes may be raw values.
const char* container_of(Source& source, const MappedFile& start) {
  for (const auto& [magic, kind] : kContainers) {
    if (start.text().starts_with(magic)) return kind;
  }
  if (is_safetensors(start)) {  // One byte in 256 passes that, so the header's length and next byte must fit too.
    const auto length = compressed::read_at<uint64_t>(start.bytes(), 0);
    if (length >= 2 && length <= kLargestHeader && start.text().substr(9, 1).find_first_of("\"} \t\r\n") == 0)
      return "a safetensors file";
  }
  return is_compressed(source) ? "a stream that kernlet has compressed" : nullptr;
}

}  // namespace

ArraySource::ArraySource(const std::string& path, int32_t dtype, const std::optional<Shape>& shape, int64_t most_held)
    : path_(path), source_(path), dtype_(dtype), shape_(shape), most_held_(most_held) {
  const std::span first_bytes = source_.peek(kLargestNpyHeader);
  const MappedFile start(source_.name(), {reinterpret_cast<const char*>(first_bytes.data()), first_bytes.size()});
  std::optional<NpyHeader> npy;
  if (is_npy(start)) {
    npy = read_npy_header(start);
    dtype_ = dtype_of(npy->type);
    shape_ = npy->shape;
    source_.skip(npy->bytes);
    if (!is_compressible(dtype_)) source_.refuse("it holds {}; expected f32, f64 or f16", lower_case(npy->type));
    if (shape_->size() > KL_MAX_RANK)
      source_.refuse("it has {} axes; expected at most {}", shape_->size(), +KL_MAX_RANK);
    if ((dtype != 0 && dtype != dtype_) || (shape && shape != shape_)) {
      source_.refuse("it is an npy file with {} of shape {}; leave out --dtype and --shape", dtype_name(dtype_),
                     shape_text(*shape_));
    }
  } else if (const char* kind = container_of(source_, start)) {
    const bool holds_model =
        std::string_view(kind).ends_with("GGUF file") || std::string_view(kind).ends_with("safetensors file");
    source_.refuse(
        "it is {}, and not raw values; {}", kind,
        holds_model ? "name the file without a bound or a type to compress it without loss" : "save the array as npy");
  } else if (dtype == 0 || has_suffix(path, ".npy")) {
    source_.refuse("it is not an npy file; {}",
                   dtype == 0 ? "for raw values, give their type with --dtype" : "a raw file needs another ending");
  }
  if (shape_ && !checked_size(*shape_, element_bytes(dtype_)))
    source_.refuse("the shape {} is too large", shape_text(*shape_));

  if (const auto bytes = source_.remaining()) {
    check_length(*bytes, true);
    if (!shape_) shape_ = Shape{*bytes / element_bytes(dtype_)};
  }
  if (npy && npy->needs_reordering()) {
    const Bytes& stored = hold("an array in Fortran order or with big-endian bytes");
    held_ = npy->reordered(stored);
  }
}

void ArraySource::check_length(int64_t bytes, bool is_all) const {
  const int64_t size = element_bytes(dtype_);
  if (!shape_ && is_all && bytes % size != 0)
    source_.refuse("its {} bytes are not whole values of {}", bytes, dtype_name(dtype_));
  const int64_t wanted = shape_ ? element_count(*shape_) * size : bytes;
  if (bytes > wanted || (is_all && bytes < wanted)) {
    source_.refuse("it has {}{} bytes of values, and {} of shape {} takes {}", is_all ? "" : "at least ", bytes,
                   dtype_name(dtype_), shape_text(shape_.value_or(Shape{})), wanted);
  }
}

const Bytes& ArraySource::hold(std::string_view reason) {
  const auto refuse = [&] {
    source_.refuse("it is too large to hold in memory (over {} bytes), which {} needs", most_held_, reason);
  };
  if (shape_ && element_count(*shape_) * element_bytes(dtype_) > most_held_) refuse();
  const Bytes& bytes = held_.emplace(source_.read_up_to(most_held_));
  if (!source_.peek(1).empty()) refuse();
  check_length(std::ssize(bytes), true);
  if (!shape_) shape_ = Shape{std::ssize(bytes) / element_bytes(dtype_)};
  return bytes;
}

std::span<std::byte> ArraySource::read(std::span<std::byte> to) {
  if (held_) {
    to = to.first(std::min<size_t>(to.size(), held_->size() - position_));
    std::copy_n(held_->begin() + position_, to.size(), to.begin());
  } else {
    const size_t got = source_.read(to);
    check_length(position_ + static_cast<int64_t>(got), got < to.size());
    to = to.first(got);
  }
  position_ += std::ssize(to);
  return to;
}

std::span<const std::byte> ArraySource::whole(std::string_view reason) {
  if (held_) return *held_;
  if (const auto bytes = source_.remaining(); bytes && path_ != "-") {
    const std::span values = mapped_.emplace(path_).bytes().last(*bytes);
    if (reinterpret_cast<uintptr_t>(values.data()) % element_bytes(dtype_) == 0) return values;
  }
  return hold(reason);
}

void ArraySource::allow_restart(std::string_view reason) {
  if (!held_ && !source_.remaining()) hold(reason);
}

void ArraySource::restart() {
  if (!held_) source_.seek(-position_);
  position_ = 0;
}

}  // namespace kernlet::files
