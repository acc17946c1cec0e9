// Quantize must give the reference's bytes, and dequantize its bits.
#include <cmath>
#include <limits>

#include "plugins/families/quantize/check/cases.hpp"

namespace kernlet::check {
namespace {

struct Nf4Case {
  int64_t count;
  int32_t block_size;
  bool nested;
  Place place = {};
};

constexpr Nf4Case kNf4Cases[] = {
    {0, 64, false},
    {0, 64, true},
    {1, 64, false, {.exact = true}},
    {1, 64, true},
    {63, 64, true, {.exact = true}},
    {65, 64, false},
    {65, 32, true, {.misaligned = true}},
    {2479, 64, true, {.on_host = true}},
    {16384, 64, false, {.exact = true}},
    {24593, 32, false, {.misaligned = true, .exact = true}},
    {24593, 128, false, {.on_host = true}},
    {40001, 256, true},
    {40002, 512, false},
    {40003, 1024, true, {.misaligned = true}},
    {40004, 2048, false},
    {40005, 4096, true, {.exact = true}},
    {200003, 32, true},
};

// Columns are rounded up to what the format needs. The number of cases is no multiple of three, so the types take
// turns.
constexpr struct {
  int64_t rows;
  int64_t columns;
  Place place = {};
} kCasesForEveryFormat[] = {
    {0, 64},
    {3, 0},
    {1, 1, {.exact = true}},
    {131, 133, {.misaligned = true, .exact = true}},
    {257, 128, {.exact = true}},
    {5, 2080, {.on_host = true}},
    {1, 17001},  // Longer than a thread block holds.
};

bool always_searches(const Encoding& encoding) {
  return encoding.format.ends_with("_k") || encoding.format.starts_with("iq");
}

// What the codes of a table format stand for, in rising order. Other formats get some of their ties from halves.
std::vector<float> sorted_levels(const Encoding& encoding) {
  HostArray table(KL_F32, {256});
  if (encoding.format == "map8") {
    table.bytes = quantize_on_host(cpu_context().get(), table.tensor(), encoding).parts[KL_PART_TABLE];
  } else {
    table = levels_of(encoding.format == "fp4" ? "fp4" : "nf4");
  }
  std::vector<float> levels(table.count());
  for (int64_t i = 0; i < table.count(); ++i) levels[i] = table.at(i);
  std::ranges::sort(levels);
  return levels;
}

// Stretches of different kinds: ordinary, of any magnitude up to 2^highest, zero, subnormal, next to the thresholds,
// halves, and of one sign.
HostArray awkward_values(int32_t dtype, const Shape& shape, const Encoding& encoding, int highest, Random& random) {
  const std::vector<float> levels = sorted_levels(encoding);
  HostArray values(dtype, shape);
  const int lowest = dtype == KL_F16 ? -25 : -128;
  int64_t kind = 0;
  float deviation = 1;
  for (int64_t i = 0, count = values.count(); i < count; ++i) {
    if (i % 32 == 0 && random.below(3) == 0) {
      kind = random.below(9);
      const int64_t exponent = kind == 1 ? lowest + random.below(highest - lowest) : random.below(9) - 8;
      deviation = std::ldexp(1.0F, static_cast<int>(exponent));
    }
    float value = deviation * random.normal();
    if (kind == 2) value = i % 2 == 0 ? 0.0F : -0.0F;
    if (kind == 3) value = 1e-40F * random.normal();
    if (kind == 4) {
      const int64_t code = random.below(std::ssize(levels) - 1);
      const float midpoint = (levels[code] + levels[code + 1]) / 2;
      const int64_t reach = random.below(2) == 0 ? 2 : 16;
      value = i % 32 == 0
                  ? 1.0F
                  : float_from_bits(bits_of(midpoint) + (midpoint == 0 ? 0 : random.below(2 * reach + 1) - reach));
    }
    if (kind == 5) value = i % 32 == 0 ? 127.0F : static_cast<float>(random.below(509) - 254) / 2;
    if (kind == 6) value = std::abs(value) + deviation;
    values.set(i, value);
  }
  return values;
}

// Independent of the reference: no value is further from its original than half the widest step of its block.
void expect_within_a_step(const HostArray& original, const HostArray& decoded, int64_t block_size) {
  constexpr double kHalfWidestStep = 0.152;
  for (int64_t start = 0; start < original.count(); start += block_size) {
    const int64_t end = std::min(start + block_size, original.count());
    double largest = 0;
    for (int64_t i = start; i < end; ++i) largest = std::max<double>(largest, std::abs(original.at(i)));
    for (int64_t i = start; i < end; ++i) {
      expect(std::abs(static_cast<double>(decoded.at(i)) - original.at(i)) <=
                 kHalfWidestStep * largest + std::numeric_limits<float>::min(),
             "value {} is {} and decodes to {}", i, original.at(i), decoded.at(i));
    }
  }
}

class QuantizeCase {
 public:
  QuantizeCase(Suite& suite, const Session& session, const Encoding& encoding, int32_t dtype, const Shape& shape,
               Place place)
      : suite_(suite),
        session_(session),
        encoding_(encoding),
        dtype_(dtype),
        shape_(shape),
        place_(suite.place(place)),
        random_(element_count(shape) + dtype) {}

  QuantizeCase& with_search() {
    options_.flags = KL_QUANTIZE_SEARCH;
    return *this;
  }

  // Up to the largest number of the type, each block from a range of its own. All must decode to finite values.
  void run_at_the_top(float top) {
    HostArray values(dtype_, shape_);
    const auto share = [&] { return static_cast<float>(random_.below(1001)) / 1000; };
    float highest = 0;
    float lowest = 0;
    for (int64_t i = 0; i < values.count(); ++i) {
      if (i % 256 == 0) {
        highest = top * (random_.below(2) == 0 ? 1 : 1 - share() / 10) * (random_.below(2) == 0 ? 1.0F : -1.0F);
        lowest = highest * (random_.below(4) == 0 ? -1 : 2 * share() - 1);
      }
      const float part = i % 32 < 2 ? static_cast<float>(i % 32) : share();
      values.set(i, part * highest + (1 - part) * lowest);
    }
    const HostQuantized encoded = quantize(values);
    suite_.run(formatted("the largest values of {} in {}", dtype_name(dtype_), encoding_.text()), [&] {
      const HostArray decoded = dequantize_on_host(suite_.reference(), encoded.view(), dtype_);
      if (encoding_.format == "q2_k" || encoding_.format.starts_with("iq3") ||
          (encoding_.format == "int2_grouped" && (options_.flags & KL_QUANTIZE_SEARCH) != 0)) {
        // A search among so few levels clips single values, and parity flips signs. Four even levels would give 0.192.
        double squares = 0;
        for (int64_t i = 0; i < values.count(); ++i) squares += std::pow(decoded.at(i) / top - values.at(i) / top, 2);
        const double error = std::sqrt(squares / static_cast<double>(values.count()));
        return expect(error < 0.2, "the root mean square error is {} of the top", error);
      }
      const double most = encoding_.format == "int2_grouped" ? 0.4 : 0.3;  // Half of its step is a third of the top.
      for (int64_t i = 0; i < values.count(); ++i) {
        expect(std::abs(decoded.at(i) / top - values.at(i) / top) < most, "value {} is {} and decodes to {}", i,
               values.at(i), decoded.at(i));
      }
    });
  }

  void run(int highest_exponent) {
    const HostArray values = awkward_values(dtype_, shape_, encoding_, highest_exponent, random_);
    dequantize("dequantize", can_encode(encoding_) ? quantize(values)
                                                   : sample_weights(suite_.reference(), values, encoding_, random_));
    if (values.count() > 0 && options_.flags == 0)
      dequantize("dequantize random bytes as", random_bytes(shape_, encoding_, random_));
  }

 private:
  void each_kernel(const char* action, std::initializer_list<const char*> operations,
                   const std::function<void(const kl_call&)>& body) {
    const auto kernels =
        element_count(shape_) > 0 ? kernels_for(session_, encoding_, operations) : std::vector<std::string>{};
    suite_.run_on_each(kernels,
                       formatted("{} {} {} of {}", action, encoding_.text(), shape_text(shape_), dtype_name(dtype_)),
                       [&](const std::string& kernel) { body(session_.call(kernel)); });
  }

  // Gives the reference's result.
  HostQuantized quantize(const HostArray& values) {
    HostQuantized wanted = quantize_on_host(suite_.reference(), values.tensor(), encoding_, &options_);
    const bool searches = options_.flags != 0 || always_searches(encoding_);
    const auto check = [&](const kl_call& call) {
      const GuardedArray x(session_, place_, values);
      const GuardedQuantized q(session_, place_, wanted.description);
      kl::check(queue<kl_quantize, kl_quantize_plan>(session_, call, x.tensor(), q.view(), &options_));
      session_.synchronize();
      const HostQuantized result = q.read();
      expect_same_parts(result, wanted);
      if (encoding_.format != "nf4" || encoding_.nested || searches) return;
      expect_within_a_step(values, dequantize_on_host(suite_.reference(), result.view(), KL_F32), q.view()->block_size);
    };
    if (searches) {
      each_kernel("search", {"search"}, check);
    } else if (encoding_.nested) {
      each_kernel("quantize", {"quantize", "sum_scales", "nest_scales"}, check);
    } else if (encoding_.format == "map8") {
      each_kernel("quantize", {"quantize", "set_table"}, check);
    } else if (encoding_.block_rows == KL_BLOCK_WHOLE || encoding_.format == "nvfp4") {
      each_kernel("quantize", {"quantize", "find_largest"}, check);
    } else {
      each_kernel("quantize", {"quantize"}, check);
    }
    return wanted;
  }

  void dequantize(const char* action, const HostQuantized& encoded) {
    const HostArray wanted = dequantize_on_host(suite_.reference(), encoded.view(), dtype_);
    const GuardedQuantized q(session_, place_, encoded);
    each_kernel(action, {"dequantize"}, [&](const kl_call& call) {
      const GuardedArray y(session_, place_, dtype_, shape_);
      kl::check(queue<kl_dequantize, kl_dequantize_plan>(session_, call, q.view(), y.tensor(), nullptr));
      expect_same_values(y.read(), wanted);
    });
  }

  Suite& suite_;
  const Session& session_;
  const Encoding& encoding_;
  int32_t dtype_;
  Shape shape_;
  Place place_;
  Random random_;
  kl_quantize_options options_ = sized<kl_quantize_options>();
};

}  // namespace

void quantize_cases(Suite& suite, const Session& session) {
  constexpr int kEveryFormatTakes = 12;  // As an exponent.
  for (const int32_t dtype : kFloatTypes) {
    for (const Nf4Case& each : kNf4Cases) {
      const Encoding encoding{"nf4", each.block_size, each.nested};
      QuantizeCase(suite, session, encoding, dtype, {each.count}, each.place)
          .run(dtype != KL_F16 && each.count > 100000 ? 122 : kEveryFormatTakes);
    }
  }
  size_t turn = 0;
  for (const Encoding& encoding : awkward_encodings()) {
    for (const auto& [rows, columns, place] : kCasesForEveryFormat) {
      const Shape shape = {rows, round_up(columns, format_named(encoding.format).column_multiple)};
      QuantizeCase(suite, session, encoding, kFloatTypes[turn++ % 3], shape, place).run(kEveryFormatTakes);
    }
    if (can_encode(encoding)) QuantizeCase(suite, session, encoding, KL_F16, {96, 256}, {}).run_at_the_top(65504);
    if (encoding.nested) QuantizeCase(suite, session, encoding, KL_BF16, {96, 256}, {}).run_at_the_top(0x1.fep127F);
    if (can_search(encoding) && !always_searches(encoding)) {
      const Shape shape = {9, round_up<int64_t>(1057, format_named(encoding.format).column_multiple)};
      QuantizeCase(suite, session, encoding, kFloatTypes[turn++ % 3], shape, {.misaligned = true, .exact = true})
          .with_search()
          .run(kEveryFormatTakes);
      QuantizeCase(suite, session, encoding, KL_F16, {48, 256}, {}).with_search().run_at_the_top(65504);
    }
    // Each type has its own kernel for these.
    for (const int32_t dtype : kFloatTypes) {
      if (encoding.reordered)
        QuantizeCase(suite, session, encoding, dtype, {67, 1056}, {.exact = true}).run(kEveryFormatTakes);
    }
  }
}

}  // namespace kernlet::check
