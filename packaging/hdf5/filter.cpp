// The HDF5 filter. A stored chunk is one stream. docs/hdf5.md lists the parameters.
#include <kernlet/kernlet.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/formats/compressed/brick_values.hpp"
#include "packaging/hdf5/library.hpp"

namespace kernlet::hdf5 {
namespace {

constexpr int kFilterId = 51276;  // From the range for private filters.
constexpr size_t kUsersValues = 3;

// The filter's parameters. The user gives the first three, and the rest come from the dataset.
struct Parameters {
  enum Flag : u8 { kIsBigEndian = 1, kIsShuffled = 2, kHasFill = 4 };

  unsigned bound[2];  // The low and the high word of a double.
  unsigned level;
  unsigned dtype;  // 0 for a type that passes through.
  unsigned flags;
  unsigned fill[2];
  unsigned rank;
  unsigned shape[KL_MAX_RANK];

  static double joined(const unsigned (&words)[2]) { return real_from_bits(words[0] | u64{words[1]} << 32); }
  [[nodiscard]] size_t value_bytes() const { return bytes_of_dtype(static_cast<int>(dtype)); }
};
constexpr size_t kAllValues = sizeof(Parameters) / sizeof(unsigned);

// An IEEE type or bf16, by where its exponent lies.
unsigned dtype_of(const Library& library, Id type) {
  if (library.call("H5Tget_class", type) != kFloatClass || library.call("H5Tget_order", type) > kBigEndian) return 0;
  size_t fields[5] = {};
  library.call("H5Tget_fields", type, &fields[0], &fields[1], &fields[2], &fields[3], &fields[4]);
  const auto [sign_at, exponent_at, exponent_bits, mantissa_at, mantissa_bits] = fields;
  const auto bits = 8 * library.call<size_t>("H5Tget_size", type);
  if (sign_at != bits - 1 || exponent_at + exponent_bits != sign_at || mantissa_at != 0 ||
      mantissa_bits != exponent_at ||
      library.call<size_t>("H5Tget_ebias", type) != (size_t{1} << (exponent_bits - 1)) - 1) {
    return 0;
  }
  if (bits == 16) return exponent_bits == 5 ? KL_F16 : (exponent_bits == 8 ? KL_BF16 : 0);
  return bits == 32 && exponent_bits == 8 ? KL_F32 : (bits == 64 && exponent_bits == 11 ? KL_F64 : 0);
}

// Null, or what is wrong.
const char* complete_parameters(const Library& library, Id properties, Id type) {
  Parameters own{};
  unsigned filter_flags = 0;
  size_t count = kAllValues;
  if (library.call("H5Pget_filter_by_id2", properties, kFilterId, &filter_flags, &count, &own, size_t{0}, nullptr,
                   nullptr) < 0)
    return "its parameters cannot be read";
  const double bound = Parameters::joined(own.bound);
  if (count < kUsersValues - 1 || !std::isfinite(bound) || bound < 0 || own.level > 1)
    return "expected the low and the high word of a bound that is not negative, and then the level 0 or 1";
  own = {{own.bound[0], own.bound[1]}, own.level, dtype_of(library, type), 0, {}, 0, {}};

  // Only shuffling may come first, since this filter can undo that.
  for (unsigned place = 0; own.dtype != 0; ++place) {
    size_t none = 0;
    const int earlier =
        library.call("H5Pget_filter2", properties, place, nullptr, &none, nullptr, size_t{0}, nullptr, nullptr);
    if (earlier == kFilterId) break;
    if (earlier != kShuffleFilter || place > 0)
      return "it needs the values themselves, so no filter but shuffle may come before it";
    own.flags |= Parameters::kIsShuffled;
  }
  if (library.call("H5Tget_order", type) == kBigEndian) own.flags |= Parameters::kIsBigEndian;
  int fill_state = 0;
  double fill = 0;
  if (own.dtype != 0 && library.call("H5Pfill_value_defined", properties, &fill_state) >= 0 &&
      fill_state == kFillIsUsers &&
      library.call("H5Pget_fill_value", properties, library.id("H5T_NATIVE_DOUBLE_g"), &fill) >= 0 &&
      std::isfinite(fill)) {
    own.flags |= Parameters::kHasFill;
    own.fill[0] = static_cast<unsigned>(bits_of(fill));
    own.fill[1] = static_cast<unsigned>(bits_of(fill) >> 32);
  }

  // Axes beyond kernlet's most are merged into the first.
  constexpr int kMostAxesOfHdf5 = 32;
  uint64_t shape[kMostAxesOfHdf5];
  const int rank = library.call("H5Pget_chunk", properties, kMostAxesOfHdf5, +shape);
  if (rank <= 0) return "the dataset has no chunks";
  own.rank = std::min<int>(rank, KL_MAX_RANK);
  std::fill_n(own.shape, own.rank, 1);
  for (int axis = 0; axis < rank; ++axis) {
    unsigned& extent = own.shape[std::max<int>(axis - rank + static_cast<int>(own.rank), 0)];
    if (__builtin_mul_overflow(extent, shape[axis], &extent)) return "a chunk has too many values";
  }
  return library.call("H5Pmodify_filter", properties, kFilterId, filter_flags, kAllValues, &own) < 0
             ? "its parameters cannot be set"
             : nullptr;
}

int set_local(Id properties, Id type, Id /*space*/) {
  const Library library(__builtin_return_address(0));
  if (library.find("H5Pmodify_filter") == nullptr) return -1;
  const char* fault = complete_parameters(library, properties, type);
  if (fault != nullptr) library.complain(fault);
  return fault != nullptr ? -1 : 0;
}

// A chunk comes from the host and goes back there, so a GPU would gain nothing.
kl_context* cpu_context() {
  static kl_context* const context = [] {
    kl_context_options options{};
    options.size = sizeof(options);
    options.device = "cpu";
    kl_context* made = nullptr;
    return kl_context_create(&options, &made) == KL_OK ? made : nullptr;
  }();
  return context;
}

// Moves bytes between the chunk as HDF5 has it and values of this machine.
void rearrange(const Parameters& own, size_t count, u8* stored, u8* values, bool to_values) {
  const size_t size = own.value_bytes();
  const bool is_shuffled = (own.flags & Parameters::kIsShuffled) != 0;
  for (size_t byte = 0; byte < size; ++byte) {
    u8* in_chunk = stored + byte * (is_shuffled ? count : 1);
    u8* in_values = values + ((own.flags & Parameters::kIsBigEndian) != 0 ? size - 1 - byte : byte);
    for (size_t i = 0; i < count; ++i, in_chunk += is_shuffled ? 1 : size, in_values += size) {
      *(to_values ? in_values : in_chunk) = *(to_values ? in_chunk : in_values);
    }
  }
}

// The value to keep exactly, or NaN. A stream has one, and keeps NaN and values too large for steps anyway. So it is
// the dataset's fill value if that needs the help. Otherwise it is an extreme that may be a marker, such as -9999 or
// 999.9: HDF5 tells no filter of an attribute like missing_value, and nccopy leaves the fill value unset.
template <class Real, class Bits>
double marker_among(const Bits* values, size_t count, const Parameters& own) {
  const int dtype = static_cast<int>(own.dtype);
  const double fill = (own.flags & Parameters::kHasFill) != 0 ? Parameters::joined(own.fill) : compressed::no_fill();
  const compressed::Quantizer<Real> quantizer(dtype, Parameters::joined(own.bound), fill);
  const compressed::BrickValues<Real> map{dtype, false, 0, 0};
  const Real largest = quantizer.most_steps * quantizer.step;
  Real low = 0;
  Real high = 0;
  bool has_fill = false;
  for (size_t i = 0; i < count; ++i) {
    const Real value = magnitude_of(map.widen(values[i])) < largest ? map.widen(values[i]) : 0;
    low = std::min(low, value);
    high = std::max(high, value);
    has_fill |= value == quantizer.fill;
  }
  // Nor may another value turn into the fill value.
  const Real nearest = compressed::Quantizer<Real>::restore(quantizer.quantize(quantizer.fill).steps, quantizer.step);
  if (has_fill || (nearest == quantizer.fill && fill >= low - quantizer.step && fill <= high + quantizer.step))
    return fill;
  for (const double extreme : {-low > high ? low : high, -low > high ? high : low}) {
    const bool is_round =
        std::abs(extreme) >= 1e9 || static_cast<float>(std::round(extreme * 100) / 100) == static_cast<float>(extreme);
    if (extreme != 0 && is_round) return extreme;
  }
  return fill;
}

struct Free {
  void operator()(u8* bytes) const { std::free(bytes); }
};
using Buffer = std::unique_ptr<u8, Free>;

Buffer allocate(size_t bytes) { return Buffer(static_cast<u8*>(std::malloc(bytes))); }

kl_tensor vector_of(void* data, int32_t dtype, size_t count) {
  return {data, KL_CPU, 0, dtype, 1, 0, {static_cast<int64_t>(count)}, {}};
}

// Replaces the chunk by its stream or its values. Returns null, or what is wrong.
const char* convert(const Parameters& own, bool decodes, u8* chunk, size_t& bytes, Buffer& result) {
  kl_tensor array{nullptr, KL_CPU, 0, static_cast<int32_t>(own.dtype), static_cast<int16_t>(own.rank), 0, {}, {}};
  std::copy_n(own.shape, own.rank, array.shape);
  uint64_t worst = 0;
  if (kl_compress_worst_size(&array, nullptr, &worst) != KL_OK || cpu_context() == nullptr) return kl_last_error();
  size_t count = 1;
  for (unsigned axis = 0; axis < own.rank; ++axis) count *= own.shape[axis];
  const size_t plain_bytes = count * own.value_bytes();

  auto info = kl_compressed_info{};
  info.size = sizeof(info);
  if (decodes && kl_compressed_describe(chunk, bytes, &info) != KL_OK) return kl_last_error();
  if (decodes ? info.view.dtype != array.dtype || !std::equal(array.shape, array.shape + KL_MAX_RANK, info.view.shape)
              : bytes != plain_bytes)
    return "a chunk does not have the dataset's type and shape";
  const bool is_rearranged = (own.flags & (Parameters::kIsBigEndian | Parameters::kIsShuffled)) != 0;
  const Buffer values = allocate(is_rearranged ? plain_bytes : 1);
  result = allocate(decodes ? plain_bytes : worst);
  if (!values || !result) return "there is no memory for a chunk";
  array.data = is_rearranged ? values.get() : (decodes ? result.get() : chunk);

  if (decodes) {
    const kl_tensor packed = vector_of(chunk, KL_U8, bytes);
    if (kl_decompress(cpu_context(), 1, &packed, &array, nullptr, nullptr) != KL_OK) return kl_last_error();
    if (is_rearranged) rearrange(own, count, result.get(), values.get(), false);
    bytes = plain_bytes;
    return nullptr;
  }
  if (is_rearranged) rearrange(own, count, chunk, values.get(), true);
  const double marker = own.dtype == KL_F64   ? marker_among<double>(static_cast<const u64*>(array.data), count, own)
                        : own.dtype == KL_F32 ? marker_among<float>(static_cast<const u32*>(array.data), count, own)
                                              : marker_among<float>(static_cast<const u16*>(array.data), count, own);
  kl_compress_options options{};
  options.size = sizeof(options);
  options.flags = (own.level != 0 ? KL_COMPRESS_HIGH : 0) | (std::isnan(marker) ? 0 : KL_COMPRESS_FILL);
  options.bound = Parameters::joined(own.bound);
  options.fill = std::isnan(marker) ? 0 : marker;
  int64_t length = 0;
  const kl_tensor packed = vector_of(result.get(), KL_U8, worst);
  const kl_tensor size = vector_of(&length, KL_I64, 1);
  if (kl_compress(cpu_context(), 1, &array, &packed, &size, &options, nullptr) != KL_OK) return kl_last_error();
  bytes = length;
  return nullptr;
}

// Returns the new size, or 0 if it fails. HDF5 completes no parameters for types of variable length.
size_t filter(unsigned flags, size_t count, const unsigned* values, size_t bytes, size_t* room, void** buffer) {
  Parameters own{};
  if (count <= kUsersValues) return bytes;
  std::memcpy(&own, values, std::min(count, kAllValues) * sizeof(unsigned));
  if (own.dtype == 0) return bytes;
  Buffer result;
  const char* fault = count != kAllValues || own.rank > KL_MAX_RANK || own.flags > 7
                          ? "the dataset's parameters are damaged, or of a later release"
                          : convert(own, (flags & kDecodes) != 0, static_cast<u8*>(*buffer), bytes, result);
  if (fault != nullptr) {
    Library(__builtin_return_address(0)).complain(fault);
    return 0;
  }
  std::free(*buffer);
  *buffer = result.release();
  return *room = bytes;
}

constexpr FilterClass kFilter = {1, kFilterId, 1, 1, "kernlet", nullptr, set_local, filter};

}  // namespace
}  // namespace kernlet::hdf5

// NOLINTBEGIN(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int H5PLget_plugin_type() { return 0; }
extern "C" [[gnu::visibility("default")]] const void* H5PLget_plugin_info() { return &kernlet::hdf5::kFilter; }
// NOLINTEND(readability-identifier-naming)
