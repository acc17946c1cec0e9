// The frozen streams of version 1, and a decoder that follows docs/reference/stream-format.md and shares no code
// with the library's.
#include <bit>
#include <cmath>
#include <set>

#include "core/check/fields.hpp"
#include "core/client/stream_bytes.hpp"
#include "tests/support/checkpoints.hpp"

namespace kernlet::test {
namespace {

class Bits {
 public:
  explicit Bits(std::span<const std::byte> bytes) : bytes_(bytes) {}

  uint64_t take(int count) {
    check::expect(position_ + count <= 8 * bytes_.size(), "it ends too soon");
    uint64_t value = 0;
    for (int i = 0; i < count; ++i, ++position_)
      value |= (std::to_integer<uint64_t>(bytes_[position_ / 8]) >> position_ % 8 & 1) << i;
    return value;
  }
  Bits take_words(size_t words) {
    return Bits(bytes_.subspan(std::exchange(position_, position_ + 32 * words) / 8, 4 * words));
  }
  void skip_padding() { check::expect(take(static_cast<int>(-position_ % 32)) == 0, "the padding is not zero"); }
  [[nodiscard]] bool is_at_end() const { return position_ == 8 * bytes_.size(); }

  [[nodiscard]] uint32_t checksum(uint32_t replaced, uint32_t by) const {
    uint32_t sum = 0;
    Bits words(bytes_);
    for (uint32_t i = 0; !words.is_at_end(); ++i) {
      const auto word = static_cast<uint32_t>(words.take(32));
      uint32_t h = ((i == replaced ? by : word) + (i + 1) * 0x9E3779B9) * 0x85EBCA6B;
      h = (h ^ h >> 15) * 0xC2B2AE35;
      sum += h ^ h >> 16;
    }
    return sum;
  }

 private:
  std::span<const std::byte> bytes_;
  size_t position_ = 0;
};

class DocumentedDecoder {
 public:
  HostArray decode(std::span<const std::byte> stream) {
    Bits in(stream);
    check::expect(in.take(32) == 0x5A4C4B89 && in.take(16) == 1 && in.take(16) == 0, "it is not of version 1");
    const uint64_t checksum = in.take(32);
    const uint64_t type = in.take(16);
    bits_ = static_cast<int>(type >> 8);
    dtype_ = static_cast<int32_t>(type | 1 << 16);
    Shape shape(in.take(8));
    check::expect(in.take(8) == 1 && in.take(64) == stream.size(), "the header is wrong");
    in.take(64);
    step_ = std::bit_cast<double>(in.take(64));
    in.take(64);
    for (int64_t& extent : shape) extent = static_cast<int64_t>(in.take(64));
    check::expect(Bits(stream.first(48 + 8 * shape.size())).checksum(2, 0) == checksum,
                  "the header's checksum is wrong");

    HostArray values(dtype_, shape);
    std::vector<uint64_t> ends(1 + (values.count() + 8191) / 8192);
    for (size_t i = 1; i < ends.size(); ++i) ends[i] = in.take(64);
    for (uint32_t number = 0; number + 1 < ends.size(); ++number) {
      Bits chunk = in.take_words((ends[number + 1] - ends[number]) / 4);
      check::expect(chunk.take(32) == chunk.checksum(0, number), "chunk {}'s checksum is wrong", number);
      Bits descriptors = chunk.take_words(4);
      for (int64_t first = int64_t{8192} * number; first < std::min(values.count(), int64_t{8192} * (number + 1));
           first += 1024) {
        const Bits body = chunk.take_words(descriptors.take(12));
        const uint64_t order = descriptors.take(2);
        const int64_t count = std::min<int64_t>(values.count() - first, 1024);
        const std::vector<uint64_t> tile = decode_tile(body, order, descriptors.take(2), count);
        for (int64_t i = 0; i < count; ++i) std::memcpy(&values.bytes[(first + i) * bits_ / 8], &tile[i], bits_ / 8);
      }
      check::expect(chunk.is_at_end(), "chunk {} goes on", number);
    }
    return values;
  }

  std::set<std::string> seen;

 private:
  std::vector<uint64_t> decode_tile(Bits body, uint64_t order, uint64_t kind, int64_t count) {
    seen.insert(formatted("kind {}, order {}", kind, order));
    std::vector<uint64_t> tile(order == 3 ? count : 1024);
    if (order == 3) {
      for (uint64_t& value : tile) value = body.take(bits_);
      return tile;
    }
    const std::map<size_t, uint64_t> exceptions =
        kind == 1 || kind == 2 ? read_exceptions(body, kind) : std::map<size_t, uint64_t>{};
    const uint64_t anchor = order != 0 ? body.take(bits_ == 64 ? 64 : 32) : 0;
    shift_ = folded_ = 0;
    if (!body.is_at_end()) read_residuals(body, tile);
    uint64_t before = anchor;
    uint64_t before_that = anchor;
    for (size_t i = 0; i < tile.size(); ++i) {
      const uint64_t n = tile[i] + (order == 0 ? 0 : order == 1 ? before : 2 * before - before_that);
      before_that = std::exchange(before, n);
      tile[i] = exceptions.contains(i) ? exceptions.at(i) : kind == 3 ? exact_bits(n) : bits_of_steps(n << shift_);
    }
    return tile;
  }

  std::map<size_t, uint64_t> read_exceptions(Bits& body, uint64_t kind) const {
    std::map<size_t, uint64_t> exceptions;
    const uint64_t lanes = body.take(32);
    for (size_t i = 0; i < 1024; ++i) {
      if ((lanes >> i / 32 & 1) != 0 && body.take(1) != 0) exceptions[i] = 0;
    }
    const uint64_t only = kind == 1 ? body.take(bits_) : 0;
    for (auto& [index, value] : exceptions) value = kind == 1 ? only : body.take(bits_);
    body.skip_padding();
    return exceptions;
  }

  void read_residuals(Bits& body, std::vector<uint64_t>& residuals) {
    const uint64_t lanes = body.take(32);
    const uint64_t base = body.take(6);
    shift_ = body.take(6);
    folded_ = body.take(4);
    for (const auto& [name, value] : {std::pair{"base", base}, {"shift", shift_}, {"folded", folded_}}) {
      if (value != 0) seen.insert(name);
    }
    std::vector<int> widths(128);
    for (size_t group = 0; group < widths.size(); ++group) {
      const uint64_t code = (lanes >> group / 4 & 1) != 0 ? body.take(4) : 0;
      widths[group] = static_cast<int>(code != 0 ? base + code : 0);
    }
    for (size_t i = 0; i < residuals.size(); ++i) {
      if (const int width = widths[i / 8]; width != 0) residuals[i] = body.take(width) - (uint64_t{1} << (width - 1));
    }
    body.skip_padding();
    check::expect(body.is_at_end(), "a body goes on");
  }

  [[nodiscard]] uint64_t exact_bits(uint64_t n) const {
    if (bits_ < 64) n &= UINT32_MAX;
    return folded_ != 0 ? n >> 1 << shift_ | (n & 1) << (bits_ - 1) : n << shift_;
  }

  [[nodiscard]] uint64_t bits_of_steps(uint64_t steps) const {
    if (bits_ == 64) return std::bit_cast<uint64_t>(static_cast<double>(static_cast<int64_t>(steps)) * step_);
    uint32_t bits = 0;
    store_float(&bits, dtype_, 0, static_cast<float>(static_cast<int32_t>(steps)) * static_cast<float>(step_));
    return bits;
  }

  int32_t dtype_ = 0;
  int bits_ = 0;
  double step_ = 0;
  uint64_t shift_ = 0;
  uint64_t folded_ = 0;
};

Bytes frozen(const std::string& name) {
  const std::string bytes = read_file(golden("streams/" + name));
  const auto view = std::as_bytes(std::span(bytes));
  return {view.begin(), view.end()};
}

}  // namespace

TEST_CASE("the frozen streams decode as documented, and are what the encoder writes") {
  const kl::Context cpu = cpu_context();
  DocumentedDecoder documented;
  for (const int32_t dtype : check::kCompressibleTypes) {
    const std::string type = dtype_name(dtype);
    INFO(type);
    HostArray original(dtype, {3, 5000});
    original.bytes = frozen("original." + type);
    const std::pair<std::string, kl_compress_options> streams[] = {
        {".lossless.v1", compress_options(0)}, {".bounded.v1", compress_options(0.01, 0, check::kMixedFill)}};
    for (const auto& [ending, options] : streams) {
      const Bytes stream = frozen(type + ending);
      const HostArray decoded = decompress_on_host(cpu.get(), stream);
      CHECK(decoded.shape == original.shape);
      CHECK((decoded.bytes == documented.decode(stream).bytes));
      CHECK(check::distortion_of(cpu.get(), stream, original).largest_error() <= options.bound);
      CHECK((compress_on_host(cpu.get(), original.tensor(), options) == stream));
    }
  }
  // Four kinds of three orders, the raw tile, and a base, a shift and folding.
  INFO(join({documented.seen.begin(), documented.seen.end()}, "; "));
  CHECK(documented.seen.size() == 16);
}

TEST_CASE("any flipped bit of a stream is noticed, and so is any cut") {
  const kl::Context cpu = cpu_context();
  check::Random random(1);
  HostArray values(KL_F32, {8300});
  for (int i = 8000; i < 8300; ++i) values.set(i, i % 70 == 0 ? 1e30F * random.normal() : random.normal());
  const Bytes stream = compress_on_host(cpu.get(), values.tensor(), compress_options(0.1));
  size_t unnoticed = 0;
  for (size_t bit = 0; bit < 8 * stream.size(); ++bit) {
    Bytes changed = stream;
    changed[bit / 8] ^= std::byte{1} << bit % 8;
    unnoticed += decompress_into(cpu.get(), byte_tensor(changed), values.tensor()) == KL_OK ? 1 : 0;
  }
  CHECK(unnoticed == 0);
  for (size_t length = 0; length < stream.size(); ++length) {
    const Bytes cut(stream.data(), stream.data() + length);
    CHECK_THAT(outcome(decompress_into(cpu.get(), byte_tensor(cut), values.tensor())), has("cut short"));
  }
}

TEST_CASE("chunks that change places are noticed") {
  const kl::Context cpu = cpu_context();
  HostArray values(KL_F32, {16384});
  for (int i = 0; i < 16384; ++i) values.set(i, i < 8192 ? 1 : 2);
  Bytes stream = compress_on_host(cpu.get(), values.tensor(), compress_options(0));
  constexpr int kChunkBytes = 20 + 8 * 4;
  std::swap_ranges(stream.end() - kChunkBytes, stream.end(), stream.end() - kChunkBytes - kChunkBytes);
  CHECK_THROWS_WITH(decompress_on_host(cpu.get(), stream), has("damaged where it holds element 0"));
}

TEST_CASE("a forged header cannot ask for much memory, and a later feature is named") {
  const Bytes stream = frozen("f32.bounded.v1");
  const std::pair<void (*)(compressed::Header&), const char*> cases[] = {
      {[](compressed::Header& h) { h.shape[0] = 1 << 20; }, "damaged header"},
      {[](compressed::Header& h) { h.shape[0] = h.shape[1] = u64{1} << 32; }, "damaged header"},
      {[](compressed::Header& h) { h.shape[0] = 1 << 20, h.stream_bytes = 1 << 30; }, "cut short: it has"},
      {[](compressed::Header& h) { h.step = std::nan(""); }, "damaged header"},
      {[](compressed::Header& h) { h.version = 3; }, "later version 3, and this release reads"},
      {[](compressed::Header& h) { h.predicted_axes = 2; }, "a feature of a later version"},
      {[](compressed::Header& h) { h.flags = 1; }, "a feature of a later version"},
      {[](compressed::Header& h) { h.type_bits = 8; }, "a feature of a later version"}};
  for (const auto& [change, message] : cases) {
    auto header = compressed::read_at<compressed::Header>(stream, 0);
    change(header);
    Bytes forged = stream;
    std::ranges::copy(compressed::sealed(header), forged.begin());
    CHECK_THROWS_WITH(describe_compressed(forged), has(message));
  }
}

}  // namespace kernlet::test
