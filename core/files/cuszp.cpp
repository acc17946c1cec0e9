// A stream is a control byte for each block of 32 values, padded to a multiple of 1024, and then the blocks' bodies. A
// body is a first value that is stored apart, if any, the signs, and a plane of magnitudes for each bit, lowest first.
// In the signs and in a plane, value i is bit 7 - i % 8 of byte i / 8.
#include "core/files/cuszp.hpp"

namespace kernlet::files {
namespace {

constexpr int64_t kBlockLength = 32;
constexpr int64_t kControlMultiple = 1024;
constexpr int kPlaneBytes = kBlockLength / 8;
constexpr int kMostPlanes = 32;

struct Control {
  Control(std::byte byte, CuszpMode mode) : planes(static_cast<int>(byte)) {
    if (mode != CuszpMode::kOutlier || planes < 0x80) return;
    first_bytes = 1 + (planes >> 5 & 3);
    planes &= 31;
  }

  [[nodiscard]] int body_bytes() const {
    return planes + first_bytes == 0 ? 0 : first_bytes + kPlaneBytes * (1 + planes);
  }

  int planes;
  int first_bytes = 0;
};

template <class Real>
void decode_block(const Control& control, const std::byte* body, const CuszpStream& stream, Real* values) {
  const auto bit_at = [&](int plane, int i) {
    return static_cast<uint32_t>(body[control.first_bytes + plane * kPlaneBytes + i / 8] >> (7 - i % 8)) & 1;
  };
  uint32_t steps = 0;
  for (int i = 0; i < kBlockLength; ++i) {
    uint32_t magnitude = 0;
    for (int bit = 0; bit < control.planes; ++bit) magnitude |= bit_at(1 + bit, i) << bit;
    for (int byte = 0; i == 0 && byte < control.first_bytes; ++byte)
      magnitude |= static_cast<uint32_t>(body[byte]) << 8 * byte;
    const uint32_t stored = magnitude != 0 && bit_at(0, i) != 0 ? 0 - magnitude : magnitude;
    steps = stored + (stream.mode == CuszpMode::kFixed ? 0 : steps);
    values[i] = static_cast<Real>(static_cast<int32_t>(steps)) * static_cast<Real>(stream.bound) * 2;
  }
}

[[noreturn]] void refuse_length(const Source& source, const CuszpStream& stream, std::string_view problem) {
  source.refuse("{} for a cuSZp stream of {} values in this mode; check --shape and --mode{}", problem, stream.count,
                stream.count <= kBlockLength * kControlMultiple
                    ? " (cuSZp also reports too small a size for so few values)"
                    : "");
}

template <class Real>
void read_as(Source& source, const CuszpStream& stream, const std::function<void(std::span<const std::byte>)>& visit) {
  const int64_t blocks = divide_up(stream.count, kBlockLength);
  const Bytes controls = source.read_up_to(round_up(blocks, kControlMultiple));
  if (std::ssize(controls) < round_up(blocks, kControlMultiple)) refuse_length(source, stream, "it is cut short");
  const auto bytes_of = [&](int64_t first, int64_t end) {
    int64_t bytes = 0;
    for (int64_t block = first; block < end; ++block) bytes += Control(controls[block], stream.mode).body_bytes();
    return bytes;
  };
  for (int64_t block = 0; block < std::ssize(controls); ++block) {
    const Control control(controls[block], stream.mode);
    if (control.planes > kMostPlanes || (block >= blocks && control.body_bytes() != 0)) {
      refuse_length(source, stream, formatted("its byte {} is impossible", block));
    }
  }
  if (const auto left = source.remaining()) {
    const int64_t wanted = bytes_of(0, blocks);
    if (*left != wanted) refuse_length(source, stream, *left < wanted ? "it is cut short" : "it is too long");
  }

  std::vector<Real> values(kControlMultiple * kBlockLength);
  for (int64_t first = 0; first < blocks; first += kControlMultiple) {
    const int64_t end = std::min(first + kControlMultiple, blocks);
    const int64_t wanted = bytes_of(first, end);
    const Bytes bodies = source.read_up_to(wanted);
    if (std::ssize(bodies) < wanted) refuse_length(source, stream, "it is cut short");
    const std::byte* body = bodies.data();
    for (int64_t block = first; block < end; ++block) {
      const Control control(controls[block], stream.mode);
      decode_block(control, body, stream, &values[(block - first) * kBlockLength]);
      body += control.body_bytes();
    }
    visit(std::as_bytes(std::span(values).first(std::min(end * kBlockLength, stream.count) - first * kBlockLength)));
  }
  if (!source.peek(1).empty()) refuse_length(source, stream, "it is too long");
}

}  // namespace

void read_cuszp(Source& source, const CuszpStream& stream,
                const std::function<void(std::span<const std::byte>)>& visit) {
  (stream.dtype == KL_F64 ? read_as<double> : read_as<float>)(source, stream, visit);
}

}  // namespace kernlet::files
