#include <cmath>

#include "core/formats/formats.hpp"
#include "tests/support/checkpoints.hpp"

namespace kernlet::test {
namespace {

// Every finite value survives, and each midpoint between neighbours goes to the even one.
template <class T>
int rounding_faults(u16 infinity) {
  int faults = 0;
  for (u16 bits = 0; bits < infinity; ++bits) {
    const auto next = static_cast<u16>(bits + 1);
    const double low = T{bits}.widen();
    const double step = next < infinity ? T{next}.widen() - low : low - T{static_cast<u16>(bits - 1)}.widen();
    const auto midpoint = static_cast<float>(low + step / 2);
    faults += T::from(static_cast<float>(low)).bits != bits ||
              T::from(static_cast<float>(-low)).bits != (bits | 0x8000) ||
              T::from(midpoint).bits != (bits % 2 == 0 ? bits : next) ||
              T::from(std::nextafter(midpoint, 0.0F)).bits != bits ||
              T::from(std::nextafter(midpoint, INFINITY)).bits != next;
  }
  return faults;
}

}  // namespace

TEST_CASE("16-bit floats round to nearest even") {
  CHECK(F16{0x3C00}.widen() == 1);
  CHECK(F16{0x0001}.widen() == 0x1p-24F);
  CHECK(F16{0xFBFF}.widen() == -65504);
  CHECK(std::isinf(F16{0x7C00}.widen()));
  CHECK(rounding_faults<F16>(0x7C00) == 0);
  CHECK(rounding_faults<Bf16>(0x7F80) == 0);
  CHECK(std::isnan(F16::from(float_from_bits(0x7F800001)).widen()));
  CHECK(std::isnan(Bf16::from(float_from_bits(0xFFFFFFFF)).widen()));
}

TEST_CASE("the tables are bitsandbytes' own") {
  const std::string layer = "main_bf16_nf4_b64_nested.weight";
  const HostArray levels = load_array(golden("bitsandbytes/cases_4bit.safetensors"), layer + ".quant_map");
  const HostArray table = load_array(golden("bitsandbytes/cases_4bit.safetensors"), layer + ".nested_quant_map");
  for (int code = 0; code < 16; ++code) CHECK(bits_of(Nf4::levels().of[code]) == bits_of(levels.at(code)));
  for (int code = 0; code < 256; ++code) CHECK(bits_of(Map8::dynamic_level(code)) == bits_of(table.at(code)));
}

TEST_CASE("a nested scale takes the nearest code, and the even one on a tie") {
  float table[256];
  for (int code = 0; code < 256; ++code) table[code] = Map8::dynamic_level(code);
  for (int code = 0; code < 255; ++code) {
    const float boundary = (table[code] + table[code + 1]) * 0.5F;
    CHECK(nested::encode(table, boundary, 1, 0) == code + code % 2);
    CHECK(nested::encode(table, std::nextafter(boundary, -2.0F), 1, 0) == code);
    CHECK(nested::encode(table, std::nextafter(boundary, 2.0F), 1, 0) == code + 1);
  }
}

TEST_CASE("a small float takes the nearest code, the even one on a tie, and saturates") {
  const auto check_type = [](auto type, u32 largest_code, u32 sign, float smallest, float largest) {
    CHECK(type.decode(1) == smallest);
    CHECK(type.decode(largest_code | sign) == -largest);
    CHECK(type.encode(-1e30F) == (largest_code | sign));
    for (u32 code = 0; code < largest_code; ++code) {
      const float middle = (type.decode(code) + type.decode(code + 1)) / 2;
      CHECK(type.encode(type.decode(code)) == code);
      CHECK(type.encode(middle) == code + code % 2);
      CHECK(type.encode(std::nextafter(middle, 0.0F)) == code);
      CHECK(type.encode(-std::nextafter(middle, largest)) == ((code + 1) | sign));
    }
  };
  check_type(E4m3{}, 0x7E, 0x80, 0x1p-9F, 448);
  check_type(E5m2{}, 0x7B, 0x80, 0x1p-16F, 57344);
  check_type(E2m1{}, 7, 8, 0.5F, 6);
  CHECK((std::isnan(E4m3::decode(0x7F)) && std::isinf(E5m2::decode(0x7C)) && std::isnan(E5m2::decode(0xFD))));
}

TEST_CASE("the mean of scales is right over the whole range of floats") {
  check::Random random(1);
  for (int exponent = -120; exponent < 120; exponent += 7) {
    u64 sums[nested::kSumEntries] = {};
    long double exact = 0;
    for (; sums[nested::kSumBins] < 1000; ++sums[nested::kSumBins]) {
      const float scale = std::ldexp(1 + std::abs(random.normal()), exponent + static_cast<int>(random.below(10)) - 5);
      sums[nested::sum_term(scale).bin] += nested::sum_term(scale).amount;
      exact += scale;
    }
    CHECK(nested::mean(sums) == static_cast<float>(exact / 1000));
  }
}

}  // namespace kernlet::test
