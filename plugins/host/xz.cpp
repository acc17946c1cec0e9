#include "plugins/host/xz.hpp"

#include <algorithm>
#include <memory>

namespace kernlet::plugin {
namespace {

// The adaptive probability that a bit is 0, in 11 bits.
struct Odds {
  uint16_t of_zero = 1024;
};

// Past its end, the input reads as zeros.
class RangeDecoder {
 public:
  explicit RangeDecoder(std::span<const uint8_t> input) : next_(input.data()), end_(next_ + input.size()) {
    for (int i = 0; i < 5; ++i) code_ = code_ << 8 | next_byte();
  }

  [[gnu::always_inline]] uint32_t bit(Odds& odds) {
    refill();
    const uint32_t chance = odds.of_zero;
    const uint32_t bound = (range_ >> 11) * chance;
    const uint32_t if_one = code_ >= bound ? ~0U : 0;
    code_ -= bound & if_one;
    range_ = bound + ((range_ - 2 * bound) & if_one);
    odds.of_zero = static_cast<uint16_t>(chance + ((2048 - chance) >> 5 & ~if_one) - (chance >> 5 & if_one));
    return if_one & 1;
  }

  // A number, highest bit first. Each bit's odds depend on those before it.
  [[gnu::always_inline]] uint32_t number(Odds* tree, int bits) {
    uint32_t node = 1;
    for (int i = 0; i < bits; ++i) node = 2 * node + bit(tree[node]);
    return node - (1U << bits);
  }

  [[gnu::always_inline]] uint32_t reversed_number(Odds* tree, int bits) {
    uint32_t value = 0;
    for (uint32_t i = 0, node = 1; i < static_cast<uint32_t>(bits); ++i) {
      node = 2 * node + bit(tree[node]);
      value |= (node & 1) << i;
    }
    return value;
  }

  [[gnu::always_inline]] uint32_t even_bits(int bits) {
    uint32_t value = 0;
    for (int i = 0; i < bits; ++i) {
      refill();
      range_ >>= 1;
      value = 2 * value + (code_ >= range_ ? 1 : 0);
      code_ -= range_ * (value & 1);
    }
    return value;
  }

 private:
  [[gnu::always_inline]] uint32_t next_byte() { return next_ < end_ ? *next_++ : 0; }
  [[gnu::always_inline]] void refill() {
    if (range_ >= 1U << 24) return;
    range_ <<= 8;
    code_ = code_ << 8 | next_byte();
  }

  const uint8_t* next_;
  const uint8_t* end_;
  uint32_t range_ = ~0U;
  uint32_t code_ = 0;
};

constexpr int kStates = 12;
constexpr uint32_t kStatesAfterLiteral = 7;
constexpr int kPhases = 16;  // The low bits of a position.

struct LengthModel {
  Odds is_longer[2];
  Odds shortest[kPhases][8];
  Odds middle[kPhases][8];
  Odds longest[256];

  [[gnu::always_inline]] uint32_t read(RangeDecoder& in, size_t phase) {
    if (in.bit(is_longer[0]) == 0) return 2 + in.number(shortest[phase], 3);
    return in.bit(is_longer[1]) == 0 ? 10 + in.number(middle[phase], 3) : 18 + in.number(longest, 8);
  }
};

// LZMA's model. `properties` is (pb * 5 + lp) * 9 + lc.
class Lzma {
 public:
  explicit Lzma(int properties)
      : context_bits_(properties % 9),
        literal_phases_((1U << properties / 9 % 5) - 1),
        phases_((1U << properties / 45) - 1) {}

  static bool is_possible(int properties) { return properties < 9 * 5 * 5 && properties % 9 + properties / 9 % 5 <= 4; }

  // Fills out[at, end), and returns whether each match lay inside.
  bool decode(RangeDecoder in, uint8_t* out, size_t at, size_t end) {
    while (at < end) {
      const size_t phase = at & phases_;
      if (in.bit(is_match_[state_][phase]) == 0) {
        out[at] = literal(in, out, at);
        ++at;
        state_ = state_ < 4 ? 0 : state_ - (state_ < 10 ? 3 : 6);
        continue;
      }
      const size_t length = in.bit(is_repeat_[state_]) != 0 ? repeated_match(in, phase) : new_match(in, phase);
      const size_t distance = distances_[0];
      if (distance >= at || length > end - at) return false;
      for (const size_t stop = at + length; at < stop; ++at) out[at] = out[at - distance - 1];
    }
    return true;
  }

 private:
  // After a match, the byte that would have continued it selects the odds until a bit differs.
  [[gnu::always_inline]] uint8_t literal(RangeDecoder& in, const uint8_t* out, size_t at) {
    const uint32_t previous = at > 0 ? out[at - 1] : 0;
    Odds* const tree = literals_[((at & literal_phases_) << context_bits_) + (previous >> (8 - context_bits_))];
    if (state_ < kStatesAfterLiteral) return static_cast<uint8_t>(in.number(tree, 8));
    uint32_t node = 1;
    for (uint32_t expected = out[at - distances_[0] - 1], agrees = 256; node < 256;) {
      expected <<= 1;
      const uint32_t own = in.bit(tree[agrees + (expected & agrees) + node]);
      agrees &= expected ^ (own - 1);
      node = 2 * node + own;
    }
    return static_cast<uint8_t>(node);
  }

  [[gnu::always_inline]] uint32_t new_match(RangeDecoder& in, size_t phase) {
    const uint32_t length = new_lengths_.read(in, phase);
    state_ = state_ < kStatesAfterLiteral ? 7 : 10;
    const uint32_t slot = in.number(slots_[std::min(length - 2, 3U)], 6);
    uint32_t distance = slot;
    if (const int bits = static_cast<int>(slot / 2) - 1; slot >= 4) {
      distance = (2 | (slot & 1)) << bits;
      if (slot >= 14) distance += in.even_bits(bits - 4) << 4;
      distance += slot < 14 ? in.reversed_number(near_ + distance - slot, bits) : in.reversed_number(lowest_bits_, 4);
    }
    put_first(distance, 3);
    return length;
  }

  [[gnu::always_inline]] uint32_t repeated_match(RangeDecoder& in, size_t phase) {
    int age = 0;
    while (age < 3 && in.bit(is_older_[age][state_]) != 0) ++age;
    const bool is_one_byte = age == 0 && in.bit(is_long_[state_][phase]) == 0;
    put_first(distances_[age], age);
    state_ = state_ >= kStatesAfterLiteral ? 11 : is_one_byte ? 9 : 8;
    return is_one_byte ? 1 : repeated_lengths_.read(in, phase);
  }

  void put_first(uint32_t distance, int dropped) {
    for (int i = 3; i > 0; --i) distances_[i] = distances_[i <= dropped ? i - 1 : i];
    distances_[0] = distance;
  }

  int context_bits_;
  uint32_t literal_phases_;
  uint32_t phases_;
  uint32_t state_ = 0;
  uint32_t distances_[4] = {};  // The latest ones, less 1.
  Odds is_match_[kStates][kPhases];
  Odds is_repeat_[kStates];
  Odds is_older_[3][kStates];
  Odds is_long_[kStates][kPhases];
  Odds slots_[4][64];
  Odds near_[128];
  Odds lowest_bits_[16];
  LengthModel new_lengths_;
  LengthModel repeated_lengths_;
  Odds literals_[16][768];
};

}  // namespace

// LZMA2 is a row of chunks. A first byte of 1 or 2 starts a stored one. From 0x80 on it starts a compressed one, from
// 0xA0 on with a new model, and from 0xC0 on with new properties.
std::vector<uint8_t> unpack_xz(std::span<const uint8_t> file) {
  constexpr size_t kStreamHeaderBytes = 12;
  constexpr size_t kLongestChunkHeader = 6;  // Even the end is followed by that many bytes.
  if (file.size() <= kStreamHeaderBytes) return {};
  std::vector<uint8_t> out;
  std::unique_ptr<Lzma> lzma;
  int properties = -1;
  for (size_t at = kStreamHeaderBytes + 4 * (size_t{file[kStreamHeaderBytes]} + 1);
       at + kLongestChunkHeader <= file.size();) {
    const uint8_t* const head = &file[at];
    if (head[0] == 0) return out;
    const bool is_stored = head[0] < 0x80;
    const size_t bytes = (is_stored ? 0 : (head[0] & 31) << 16) + (head[1] << 8) + head[2] + 1;
    const size_t packed = is_stored ? bytes : (head[3] << 8) + head[4] + 1;
    if (head[0] >= 0xC0) properties = head[5];
    at += is_stored ? 3 : head[0] >= 0xC0 ? 6 : 5;
    if (packed > file.size() - at) break;
    const size_t start = out.size();
    out.resize(start + bytes);
    if (is_stored) {
      std::copy_n(&file[at], bytes, &out[start]);
    } else {
      if (properties < 0 || !Lzma::is_possible(properties)) break;
      if (head[0] >= 0xA0) lzma = std::make_unique<Lzma>(properties);
      if (!lzma->decode(RangeDecoder(file.subspan(at, packed)), out.data(), start, out.size())) break;
    }
    at += packed;
  }
  return {};
}

}  // namespace kernlet::plugin
