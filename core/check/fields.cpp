#include "core/check/fields.hpp"

#include <cmath>

#include "core/client/stream_bytes.hpp"
#include "core/formats/minifloat.hpp"

namespace kernlet::check {
namespace {

// Two parabolas that look like a sine, and are the same on every platform.
double wave(int64_t index, int64_t period) {
  const double phase = 2 * static_cast<double>(index % period) / static_cast<double>(period) - 1;
  return 4 * phase * (1 - std::abs(phase));
}

enum class Run : uint8_t {
  kSmooth,
  kSlow,
  kNoise,
  kFarFromZero,
  kConstant,
  kZeros,
  kCoarse,
  kSparse,
  kRandomBits,
  kFill,
  kCount
};

double value_in(Run run, Random& random, int64_t index, double level) {
  switch (run) {
    case Run::kSmooth: return 30 * wave(index, 700);
    case Run::kSlow: return level + wave(index, 20000);
    case Run::kNoise: return level * random.normal();
    case Run::kFarFromZero: return 20000 + 100 * wave(index, 900);
    case Run::kConstant: return level;
    case Run::kCoarse: return 8 * std::floor(4 * wave(index, 300));
    case Run::kSparse: return random.below(200) == 0 ? 3000 * random.normal() : 0;
    case Run::kFill: return kMixedFill;
    default: return 0;
  }
}

}  // namespace

HostArray smooth_field(Random& random, int32_t dtype, int64_t count) {
  HostArray array(dtype, {count});
  for (int64_t i = 0; i < count; ++i) {
    set_value(array, i, wave(i, 40009) + 0.7 * wave(i, 1201) + 0.3 * wave(i, 97) + 0.004 * random.normal());
  }
  return array;
}

HostArray activations(Random& random, int32_t dtype, int64_t count) {
  HostArray array(dtype, {count});
  for (int64_t i = 0; i < count; ++i) {
    const double scale = random.below(10000) == 0 ? 10 : 1;
    set_value(array, i, scale * random.normal());
  }
  return array;
}

HostArray mixed_field(Random& random, int32_t dtype, int64_t count) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr double kStrangers[] = {
      std::numeric_limits<double>::quiet_NaN(), kInfinity, -kInfinity, -0.0, 1e35, -1e-42, kMixedFill};
  HostArray array(dtype, {count});
  const int64_t size = element_bytes(dtype);
  for (int64_t i = 0; i < count;) {
    const auto run = static_cast<Run>(random.below(static_cast<int64_t>(Run::kCount)));
    const double level = random.normal();
    const int64_t stranger_gap = random.below(3) == 0 ? 2 + random.below(300) : INT64_MAX;
    const int64_t stranger_kinds = 1 + random.below(std::ssize(kStrangers));
    const int64_t longest = random.below(3) == 0 ? 100 : 3000;
    for (const int64_t end = std::min(count, i + 1 + random.below(longest)); i < end; ++i) {
      const bool is_stranger = random.below(stranger_gap) == 0;
      set_value(array, i, is_stranger ? kStrangers[random.below(stranger_kinds)] : value_in(run, random, i, level));
      const uint64_t bits = random.next();
      if (run == Run::kRandomBits) std::memcpy(&array.bytes[i * size], &bits, size);
    }
  }
  return array;
}

HostArray solid_field(Random& random, int32_t dtype, const Shape& shape, bool has_holes) {
  HostArray array(dtype, shape);
  for (int64_t i = 0; i < array.count(); ++i) {
    double value = 0.002 * random.normal();
    double depth = 0;
    for (int64_t axis = std::ssize(shape) - 1, left = i; axis >= 0; left /= shape[axis--]) {
      value += wave(left % shape[axis] + 11 * axis, 61 + 8 * axis) * (1 + 0.2 * value);
      depth += wave(left % shape[axis] + 5 * axis, 43);
    }
    if (has_holes && depth > 1) value = kMixedFill;
    if (has_holes && random.below(1500) == 0) value = random.below(2) == 0 ? std::nan("") : -HUGE_VAL;
    set_value(array, i, value);
  }
  return array;
}

HostArray weights(Random& random, int32_t dtype, int64_t count) {
  HostArray array(dtype, {count});
  for (int64_t i = 0; i < count;) {
    const int64_t kind = random.below(10);
    const double scale =
        std::ldexp(1 + 0.1 * static_cast<double>(kind), kind == 5 ? -132 : -static_cast<int>(random.below(6)));
    for (const int64_t end = std::min(count, i + 1 + random.below(5000)); i < end; ++i) {
      auto value = static_cast<float>(kind == 0 ? scale : scale * random.normal());
      if ((kind == 1 && random.below(2) == 0) || random.below(3000) == 0) value = 0;
      if (kind == 2 && random.below(500) == 0) value *= 300;
      if (kind == 3 && i / 32 % 9 == 0) value /= 200;
      if (kind >= 7 && random.below(600) == 0) value = std::ldexp(value, -14 - static_cast<int>(random.below(12)));
      if (kind == 4) value = Bf16::from(value).widen();
      if (is_fp8(dtype)) {
        array.bytes[i] = static_cast<std::byte>(dtype == KL_F8_E4M3 ? E4m3::encode(value * 32) : E5m2::encode(value));
      } else {
        array.set(i, value);
      }
    }
  }
  return array;
}

void reseal(std::span<std::byte> stream) {
  using namespace compressed;
  if (stream.empty()) return;
  auto header = read_at<Header>(stream, 0);
  if (header.rank > kMostAxes || header.bytes() > std::ssize(stream)) return;
  std::ranges::copy(sealed(header), stream.begin());
  if (header.check(stream.size()) != kSound) return;
  const std::span chunks = stream.subspan(header.chunks_start());
  u64 start = 0;
  for (i64 number = 0; number < header.chunks(); ++number) {
    const auto end = read_at<u64>(stream, header.bytes() + number * kIndexEntryBytes);
    if (end > chunks.size() || end < start + sizeof(u32)) return;
    u32 checksum = chunk_number_term(number);
    for (u32 word = 1; word < (end - start) / 4; ++word)
      checksum += checksum_term(read_at<u32>(chunks, start + sizeof(u32) * word), word);
    write_at(chunks, start, checksum);
    start = end;
  }
}

}  // namespace kernlet::check
