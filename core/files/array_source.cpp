#include "core/files/array_source.hpp"

#include "core/base/stream_layout.hpp"
#include "core/files/npy.hpp"

namespace kernlet::files {

ArraySource::ArraySource(const std::string& path, int32_t dtype, const std::optional<Shape>& shape, int64_t most_held)
    : source_(path), dtype_(dtype), shape_(shape), most_held_(most_held) {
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
  } else if (dtype == 0 || path.ends_with(".npy")) {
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

void ArraySource::allow_restart(std::string_view reason) {
  if (!held_ && !source_.remaining()) hold(reason);
}

void ArraySource::restart() {
  if (!held_) source_.seek(-position_);
  position_ = 0;
}

}  // namespace kernlet::files
