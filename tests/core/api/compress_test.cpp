// The compressor's promise, on the inputs that break other compressors, and its arguments.
#include <cfenv>
#include <cmath>

#include "core/check/fields.hpp"
#include "tests/support/support.hpp"

namespace kernlet::test {
namespace {

using check::Random;
using check::set_value;
using check::value_at;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

kl_context* cpu() {
  static const kl::Context kContext = cpu_context();
  return kContext.get();
}

HostArray array_from(int32_t dtype, int64_t count, const std::function<double(int64_t)>& value) {
  HostArray array(dtype, {count});
  for (int64_t i = 0; i < count; ++i) set_value(array, i, value(i));
  return array;
}

HostArray array_from(int32_t dtype, const std::vector<double>& values) {
  return array_from(dtype, std::ssize(values), [&](int64_t i) { return values[i]; });
}

struct Result {
  double bound;
  double ratio;
  double largest_error;
};

// It throws unless the promise is kept.
Result round_trip(const HostArray& values, const kl_compress_options& options) {
  const Bytes stream = compress_on_host(cpu(), values.tensor(), options);
  const double bound = describe_compressed(stream).bound;
  check::expect((options.flags & (KL_COMPRESS_OF_RANGE | KL_COMPRESS_OF_RMS)) != 0 || bound == options.bound,
                "the stream records a bound of {}", bound);
  return {bound, static_cast<double>(values.bytes.size()) / static_cast<double>(stream.size()),
          check::distortion_of(cpu(), stream, values).largest_error()};
}

double bound_for(const HostArray& values, double share, uint32_t flags, std::optional<double> fill = {}) {
  return round_trip(values, compress_options(share, flags, fill)).bound;
}

// The number of the type that is `ulps` further from zero.
void nudge(HostArray& array, int64_t index, int64_t ulps) {
  const int64_t size = element_bytes(array.dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, &array.bytes[index * size], size);
  bits += ulps;
  std::memcpy(&array.bytes[index * size], &bits, size);
}

}  // namespace

TEST_CASE("the check of the promise can fail") {
  const auto holds = [](double before, double after, double bound, std::optional<double> fill = {}) {
    const HostArray original = array_from(KL_F64, {before});
    check::Distortion distortion(
        describe_compressed(compress_on_host(cpu(), original.tensor(), compress_options(bound, 0, fill))));
    try {
      distortion.add(original.bytes, array_from(KL_F64, {after}).bytes);
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  CHECK(holds(3, 2, 1));
  CHECK(holds(1e-30, 1, 1));
  CHECK_FALSE(holds(-1e-30, 1, 1));
  CHECK_FALSE(holds(1, -1e-30, 1));
  CHECK_FALSE(holds(1, kNan, 1));
  CHECK_FALSE(holds(kNan, -kNan, 1));
  CHECK_FALSE(holds(-0.0, 0.0, 0));
  CHECK_FALSE(holds(7, 7.1, 1, 7));
  CHECK_FALSE(holds(7.1, 7, 1, 7));
}

TEST_CASE("every pattern of f16 and bf16 keeps the promise") {
  for (const int32_t dtype : {KL_F16, KL_BF16}) {
    // In order they are smooth, so that no tile is stored raw.
    HostArray patterns(dtype, {65536});
    for (int64_t i = 0; i < patterns.count(); ++i) nudge(patterns, i, i);
    for (int exponent = -134; exponent <= 129; exponent += dtype == KL_F16 && std::abs(exponent) < 30 ? 1 : 7) {
      INFO(formatted("{} within 2^{}", dtype_name(dtype), exponent));
      CHECK(round_trip(patterns, compress_options(std::ldexp(1.0, exponent))).ratio > 2);
      CHECK(round_trip(patterns, compress_options(std::nextafter(std::ldexp(1.0, exponent), 0))).ratio > 2);
    }
  }
}

TEST_CASE("values one ulp around the steps and their midpoints keep the promise") {
  for (const int32_t dtype : {KL_F32, KL_F64}) {
    for (const double bound : {1e-3, 0.1, 1.0, 3e-30, 7e20}) {
      const double step = dtype == KL_F32 ? static_cast<float>(bound) * (2 - 0x1p-7F) : bound * (2 - 0x1p-7);
      for (const double first : {-700.0, 1e3, 7e4, 0x1p22 - 1000, 1e12, 0x1p51 - 1000}) {
        HostArray values = array_from(
            dtype, 9000, [&](int64_t i) { return (first + 0.5 * std::floor(static_cast<double>(i) / 3)) * step; });
        for (int64_t i = 0; i < values.count(); ++i) nudge(values, i, i % 3 - 1);
        INFO(formatted("{} within {}, from step {}", dtype_name(dtype), bound, first));
        const Result result = round_trip(values, compress_options(bound));
        CHECK((std::abs(first) > 1e5 || result.largest_error > 0.98 * bound));
      }
    }
  }
}

TEST_CASE("subnormals and values near the largest keep the promise") {
  const std::tuple<int32_t, double, double> limits[] = {{KL_F32, 0x1p-149, 0x1.fffffep127},
                                                        {KL_F64, 0x1p-1074, 0x1.fffffffffffffp1023},
                                                        {KL_F16, 0x1p-24, 65504},
                                                        {KL_BF16, 0x1p-133, 0x1.fep127}};
  for (const auto& limit : limits) {
    const int32_t dtype = std::get<0>(limit);
    const double tiny = std::get<1>(limit);
    const double huge = std::get<2>(limit);
    INFO(dtype_name(dtype));
    const HostArray small = array_from(
        dtype, 5000, [&](int64_t i) { return tiny * static_cast<double>(i * i * (i % 2048 < 1024 ? 1 : -1)); });
    for (const double bound : {tiny / 4, tiny, 1000 * tiny, 0x1p23 * tiny, 0x1p53 * tiny})
      CHECK_NOTHROW(round_trip(small, compress_options(bound)));
    const HostArray large =
        array_from(dtype, 5000, [&](int64_t i) { return huge * (1 - static_cast<double>(i) / 2499.5); });
    for (const double bound : {huge * 1e-5, huge * 0.011, huge * 0.3, huge, std::numeric_limits<double>::max()}) {
      CHECK(round_trip(large, compress_options(bound)).ratio > 1.5);
    }
    // The range itself overflows the type.
    const Result relative = round_trip(large, compress_options(1e-3, KL_COMPRESS_OF_RANGE));
    CHECK(std::abs(relative.bound / huge - 2e-3) < 1e-12);
    CHECK(relative.ratio > 3);
    CHECK(std::abs(bound_for(large, 0.5, KL_COMPRESS_OF_RMS) / huge - 0.5 / std::sqrt(3.0)) < 1e-3);
    CHECK(std::isfinite(bound_for(large, 1e300, KL_COMPRESS_OF_RANGE)));
  }
}

TEST_CASE("random arrays keep the promise, within the worst size") {
  Random random(1);
  for (int trial = 0; trial < 120; ++trial) {
    const HostArray values = check::mixed_field(random, check::kCompressibleTypes[trial % 4], 1 + random.below(20000));
    const double bound = std::ldexp(1 + 0.2 * random.normal(), static_cast<int>(random.below(60)) - 50);
    const auto fill = trial % 3 == 0 ? std::optional(trial % 2 == 0 ? check::kMixedFill : 0.0) : std::nullopt;
    INFO(formatted("trial {}", trial));
    CHECK_NOTHROW(round_trip(values, compress_options(bound, random.below(3), fill)));
  }
  HostArray noise(KL_F16, {20001});
  for (std::byte& byte : noise.bytes) byte = static_cast<std::byte>(random.next());
  CHECK(std::ssize(compress_on_host(cpu(), noise.tensor(), compress_options(0))) == worst_size(noise.tensor()));
}

TEST_CASE("a bound near the precision of the values holds") {
  Random random(2);
  const HostArray values = array_from(KL_F32, 50000, [&](int64_t) { return 10 + 0.01 * random.normal(); });
  for (const double bound : {1e-5, 2e-6, 1e-6, 1e-9}) CHECK(round_trip(values, compress_options(bound)).ratio > 1.5);
}

TEST_CASE("short arrays come back whole, with their shape") {
  Random random(3);
  for (const Shape& shape :
       std::vector<Shape>{{}, {1}, {31}, {33}, {32768}, {0}, {3, 0, 5}, {2, 1, 3, 1, 2, 2, 1, 7}}) {
    HostArray values = array_from(KL_F32, element_count(shape), [&](int64_t) { return 50 + random.normal(); });
    values.shape = shape;
    const Bytes stream = compress_on_host(cpu(), values.tensor(), compress_options(1e-2, KL_COMPRESS_OF_RMS));
    CHECK(describe_compressed(stream).stream_bytes == stream.size());
    CHECK(decompress_on_host(cpu(), stream).shape == shape);
    CHECK(check::distortion_of(cpu(), stream, values).largest_error() < 0.6);
  }
}

TEST_CASE("zeros are written over what the output held") {
  const HostArray zeros(KL_F32, {20000});
  const HostArray used = Random(4).normals(KL_F32, zeros.shape);
  const Bytes stream = compress_on_host(cpu(), zeros.tensor(), compress_options(0.1));
  REQUIRE(decompress_into(cpu(), byte_tensor(stream), used.tensor()) == KL_OK);
  CHECK((used.bytes == zeros.bytes));
}

TEST_CASE("NaN, infinity, fill values and values of too many steps are kept, and spoil no neighbour") {
  Random random(5);
  const HostArray plain = check::smooth_field(random, KL_F32, 100000);
  const double usual = round_trip(plain, compress_options(1e-3)).ratio;
  for (const double stranger : {kNan, -kInfinity, 1e35, 1e7}) {
    HostArray values = plain;
    for (int64_t i = 0; i < values.count(); i += 997) set_value(values, i, stranger);
    const Bytes stream = compress_on_host(cpu(), values.tensor(), compress_options(1e-3));
    CHECK(bits_of(decompress_on_host(cpu(), stream).at(997)) == bits_of(values.at(997)));
    CHECK(round_trip(values, compress_options(1e-3)).ratio > 0.95 * usual);
  }
  // A fill value among the data is exact, and nothing else becomes it.
  const HostArray near_zero = array_from(KL_F32, 3000, [](int64_t i) {
    return i % 500 == 0 ? 0 : i % 100 == 0 ? 1e-4 : 1;
  });
  CHECK(round_trip(near_zero, compress_options(0.1, 0, 0.0)).ratio > 10);
}

TEST_CASE("constant arrays are exact with a relative bound, and cost almost nothing") {
  for (const double level : {0.0, -7.3, kNan, 1e35}) {
    const HostArray values = array_from(KL_F32, 1 << 19, [&](int64_t) { return level; });
    const Result result = round_trip(values, compress_options(1e-3, KL_COMPRESS_OF_RANGE));
    CHECK(result.bound == 0);
    CHECK(result.ratio > 500);
    CHECK(round_trip(values, compress_options(0.1)).ratio > 500);
  }
}

TEST_CASE("a bound of 0 is lossless and still compresses") {
  Random random(6);
  for (const int32_t dtype : check::kCompressibleTypes) {
    INFO(dtype_name(dtype));
    CHECK(round_trip(check::smooth_field(random, dtype, 50000), compress_options(0)).ratio > 1.1);
  }
  CHECK(round_trip(check::activations(random, KL_BF16, 50000), compress_options(0)).ratio > 1.25);
  const HostArray narrow = check::activations(random, KL_BF16, 50000);
  CHECK(round_trip(array_from(KL_F32, 50000, [&](int64_t i) { return narrow.at(i); }), compress_options(0)).ratio >
        2.5);
}

TEST_CASE("a relative bound leaves out what is not finite or is the fill value, and is never rounded up") {
  for (const int32_t dtype : check::kCompressibleTypes) {
    const HostArray values = array_from(dtype, {kNan, 3, -512, kInfinity, -4, 3, -4, -512, -kInfinity});
    CHECK(bound_for(values, 0.25, KL_COMPRESS_OF_RANGE, -512) == 1.75);
    CHECK(bound_for(values, 0.25, KL_COMPRESS_OF_RANGE) == 128.75);
    const double rms = bound_for(values, 1, KL_COMPRESS_OF_RMS, -512);
    CHECK((rms <= std::sqrt(12.5) && rms > std::sqrt(12.5) * (1 - 1e-12)));
    for (const uint32_t flags : {KL_COMPRESS_OF_RANGE, KL_COMPRESS_OF_RMS})
      CHECK(bound_for(array_from(dtype, {kNan, kInfinity}), 1, flags) == 0);
  }
  CHECK(bound_for(array_from(KL_F64, {1, 1e-30}), 1, KL_COMPRESS_OF_RANGE) == std::nextafter(1.0, 0));
  CHECK(bound_for(array_from(KL_F64, {0, 3}), 0.1, KL_COMPRESS_OF_RANGE) == std::nextafter(3 * 0.1, 0));

  Random random(7);
  for (const double scale : {1e-290, 1.0, 1e290}) {
    const HostArray unit = check::activations(random, KL_F64, 30000);
    double squares = 0;
    for (int64_t i = 0; i < unit.count(); ++i) squares += value_at(unit, i) * value_at(unit, i);
    const HostArray scaled = array_from(KL_F64, unit.count(), [&](int64_t i) { return scale * value_at(unit, i); });
    const double share = bound_for(scaled, 1, KL_COMPRESS_OF_RMS) / scale / std::sqrt(squares / 30000);
    CHECK((share < 1 && share > 1 - 1e-5));
  }
}

TEST_CASE("a summary of the parts gives the bound of the whole") {
  Random random(8);
  const HostArray values = check::activations(random, KL_F32, 10000);
  for (const uint32_t flags : {KL_COMPRESS_OF_RANGE, KL_COMPRESS_OF_RMS}) {
    kl_compress_options options = compress_options(0.01, flags);
    const double wanted = round_trip(values, options).bound;
    const HostArray summary(KL_U64, {KL_SUMMARY_LENGTH});
    const kl_tensor sums = summary.tensor();
    for (const kl_tensor& part : {host_tensor(values.bytes.data(), KL_F32, {3072}),
                                  host_tensor(&values.bytes[size_t{4} * 3072], KL_F32, {6928})}) {
      REQUIRE(kl_summarize(cpu(), &part, &sums, &options, nullptr) == KL_OK);
    }
    options.summary = sums;
    CHECK(round_trip(array_from(KL_F64, {1, 1.5}), options).bound == wanted);
  }
}

TEST_CASE("the bytes depend on neither threads, the limit, progress nor the caller's rounding") {
  Random random(9);
  const HostArray values = check::mixed_field(random, KL_F32, 700001);
  kl_compress_options options = compress_options(1e-42, KL_COMPRESS_OF_RMS, 0.1);
  const Bytes wanted = compress_on_host(cpu(), values.tensor(), options);
  const Bytes decoded = decompress_on_host(cpu(), wanted).bytes;
  auto settings = sized<kl_context_options>();
  settings.device = "cpu";
  settings.threads = 5;
  for (const char* limit : {"", "100k"}) {
    settings.memory_limit = limit;
    const kl::Context context(&settings);
    auto call = sized<kl_call>();
    bool has_ended = false;
    call.user = &has_ended;
    call.progress = [](void* user, int64_t done, int64_t total) {
      *static_cast<bool*>(user) = done == total;
      return 0;
    };
    std::fesetround(FE_UPWARD);
    const Bytes stream = compress_on_host(context.get(), values.tensor(), options, &call);
    const Bytes back = decompress_on_host(context.get(), wanted).bytes;
    std::fesetround(FE_TONEAREST);
    CHECK((stream == wanted && back == decoded && has_ended));
  }
}

TEST_CASE("wrong arguments to the compressor are refused by name") {
  const HostArray values(KL_F32, {100});
  const HostArray room(KL_U8, {1000});
  const HostArray size(KL_I64, {1});
  struct Arguments {
    int64_t count;
    kl_tensor x;
    kl_tensor packed;
    kl_tensor sizes;
    kl_compress_options options;
  };
  const std::pair<void (*)(Arguments&), const char*> cases[] = {
      {[](Arguments& a) { a.options.bound = -1; },
       "options.bound is -1; expected a finite number that is not negative"},
      {[](Arguments& a) { a.options.bound = kNan; }, "options.bound is nan"},
      {[](Arguments& a) { a.options.bound = kInfinity; }, "options.bound is inf"},
      {[](Arguments& a) { a.options.flags = KL_COMPRESS_OF_RANGE | KL_COMPRESS_OF_RMS; }, "choose one"},
      {[](Arguments& a) { a.options.flags = 0x100; }, "options.flags holds 0x100"},
      {[](Arguments& a) { a.options.fill = -999; }, "lacks KL_COMPRESS_FILL"},
      {[](Arguments& a) { a.options.summary = a.sizes; }, "asks for no relative bound"},
      {[](Arguments& a) { a.count = -1; }, "count is -1"},
      {[](Arguments& a) { a.x.dtype = KL_I32; }, "x.dtype is i32; expected f32, f64, f16, bf16 or FP8"},
      {[](Arguments& a) { a.x.strided = 1; }, "expected a packed tensor"},
      {[](Arguments& a) { a.packed.dtype = KL_I8; }, "packed.dtype is i8; expected u8"},
      {[](Arguments& a) { a.packed.data = a.x.data; }, "packed is written, and overlaps x"},
      {[](Arguments& a) { a.sizes.dtype = KL_I32; }, "sizes is i32 of shape [1]; expected i64 of shape [1]"},
      {[](Arguments& a) { a.packed.shape[0] = 50; }, "does not fit its buffer; it needs 84 bytes"}};
  for (const auto& [change, message] : cases) {
    Arguments a{1, values.tensor(), room.tensor(), size.tensor(), compress_options(1)};
    change(a);
    CHECK_THAT(outcome(kl_compress(cpu(), a.count, &a.x, &a.packed, &a.sizes, &a.options, nullptr)), has(message));
    CHECK(std::ranges::count(room.bytes, std::byte{0}) == room.count());
  }
  CHECK(kl_compress(cpu(), 0, nullptr, nullptr, nullptr, nullptr, nullptr) == KL_OK);
  CHECK(kl_decompress(cpu(), 0, nullptr, nullptr, nullptr, nullptr) == KL_OK);

  const Bytes stream = compress_on_host(cpu(), values.tensor(), compress_options(1));
  CHECK_THAT(outcome(decompress_into(cpu(), byte_tensor(stream), values.tensor(), -1)), has("options.starts[0] is -1"));
  CHECK_THAT(outcome(decompress_into(cpu(), byte_tensor(stream), values.tensor(), 1)),
             has("y is for 100 values of f32 from index 1 on, but packed holds 100 of f32"));
  CHECK_THAT(outcome(kl_decompress(cpu(), 1, nullptr, nullptr, nullptr, nullptr)), has("y is NULL"));
}

TEST_CASE("the public fields keep the promise, at better ratios than cuSZp's best mode", "[may_skip]") {
  const char* data = std::getenv("KERNLET_TEST_DATA");
  if (data == nullptr) SKIP_CASE("KERNLET_TEST_DATA is not set");
  // At 1e-2, 1e-3 and 1e-4 of the range. cuSZp breaks the bound on the last field, so its figures are PFPL's.
  const std::pair<std::string, std::array<double, 3>> fields[] = {
      {"camse_t850_48602.f32", {10.83, 5.58, 3.59}},  {"echam_t_17x96x192.f32", {12.85, 7.28, 4.38}},
      {"seaice_120x49x100.f32", {9.01, 5.83, 4.14}},  {"vorticity_41x128x128.f32", {10.82, 5.59, 3.55}},
      {"pressure_384x384.f64", {19.88, 10.64, 6.80}}, {"pop_temp_fill_384x320.f32", {7.63, 5.07, 3.59}}};
  for (const auto& [name, rivals] : fields) {
    const std::string bytes = read_file(formatted("{}/fields/{}", data, name));
    const int32_t dtype = name.ends_with("f64") ? KL_F64 : KL_F32;
    HostArray values(dtype, {std::ssize(bytes) / element_bytes(dtype)});
    std::ranges::copy(std::as_bytes(std::span(bytes)), values.bytes.begin());
    for (int i = 0; i < 3; ++i) {
      INFO(formatted("{} at 1e-{}", name, 2 + i));
      CHECK(round_trip(values, compress_options(std::pow(10.0, -2 - i), KL_COMPRESS_OF_RANGE, 9.96921e36)).ratio >
            rivals[i]);
    }
  }
}

}  // namespace kernlet::test
