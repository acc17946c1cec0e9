// Quantize must give the reference's bytes, and dequantize its bits.
#include <cmath>
#include <limits>

#include "core/check/selftest/suite.hpp"

namespace kernlet::check {
namespace {

struct Case {
  int64_t count;
  int32_t block_size;
  bool nested;
  Place place = {};
};

constexpr Case kCases[] = {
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

// Runs of 32 values of different kinds: ordinary, of any magnitude, zero, subnormal, and next to the thresholds.
HostArray awkward_values(int32_t dtype, int64_t count, Random& random) {
  const HostArray levels = levels_of("nf4");
  HostArray values(dtype, {count});
  int64_t kind = 0;
  float deviation = 1;
  for (int64_t i = 0; i < count; ++i) {
    if (i % 32 == 0 && random.below(3) == 0) {
      kind = random.below(8);
      const int exponent = static_cast<int>(dtype == KL_F16 ? random.below(38) - 25 : random.below(250) - 128);
      deviation = std::ldexp(1.0F, kind == 1 && count > 100000 ? exponent : static_cast<int>(random.below(9)) - 8);
    }
    float value = deviation * random.normal();
    if (kind == 2) value = i % 2 == 0 ? 0.0F : -0.0F;
    if (kind == 3) value = 1e-40F * random.normal();
    if (kind == 4) {
      const int64_t code = random.below(15);
      const float midpoint = (levels.at(code) + levels.at(code + 1)) / 2;
      value = i % 32 == 0 ? 1.0F : float_from_bits(bits_of(midpoint) + static_cast<u32>(random.below(5)) - 2);
    }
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

void run_case(Suite& suite, const Session& session, const Case& each, int32_t dtype) {
  Random random(each.count + dtype);
  const HostArray values = awkward_values(dtype, each.count, random);
  const HostQuantized encoded =
      quantize_on_host(suite.reference(), values.tensor(), {"nf4", each.block_size, each.nested});
  const std::string name = formatted("{} {} values in {} blocks of {}", each.count, dtype_name(dtype),
                                     each.nested ? "nested" : "plain", each.block_size);

  std::vector<std::string> kernels = session.kernels("quantize");
  for (const char* operation : {"sum_scales", "nest_scales"}) {
    if (each.nested && each.count > 0) std::ranges::copy(session.kernels(operation), std::back_inserter(kernels));
  }
  if (each.count == 0) kernels.clear();  // Nothing runs.
  suite.run_on_each(kernels, "quantize " + name, [&](const std::string& kernel) {
    const GuardedArray x(session, suite.place(each.place), values);
    const GuardedQuantized q(session, suite.place(each.place), encoded.description);
    const kl_call call = session.call(kernel);
    throw_if_failed(kl_quantize(session.context(), x.tensor(), q.view(), nullptr, &call));
    session.synchronize();
    const HostQuantized result = q.read();
    expect_same_parts(result, encoded);
    if (!each.nested) {
      expect_within_a_step(values, dequantize_on_host(suite.reference(), result.view(), KL_F32), each.block_size);
    }
  });

  const HostArray decoded = dequantize_on_host(suite.reference(), encoded.view(), dtype);
  kernels = each.count > 0 ? session.kernels("dequantize") : kernels;
  suite.run_on_each(kernels, "dequantize " + name, [&](const std::string& kernel) {
    const GuardedQuantized q(session, suite.place(each.place), encoded);
    const GuardedArray y(session, suite.place(each.place), dtype, values.shape);
    const kl_call call = session.call(kernel);
    throw_if_failed(kl_dequantize(session.context(), q.view(), y.tensor(), nullptr, &call));
    expect_same_bytes("y", y.read().bytes, decoded.bytes);
  });
}

enum class Channel : uint8_t { kOwnReport, kSynchronize, kBlockingCall };

void not_finite_case(Suite& suite, const Session& session, int32_t dtype, float bad, Channel channel) {
  constexpr int64_t kFirstBad = 20011;
  const bool nested = channel != Channel::kSynchronize;
  HostArray values = Random(7).normals(dtype, {70000});
  for (const int64_t index : {kFirstBad, kFirstBad + 1, int64_t{69999}}) values.set(index, bad);
  const GuardedArray x(session, {.on_host = channel == Channel::kBlockingCall}, values);
  const GuardedQuantized q(session, {}, describe_quantized(values.tensor(), {.nested = nested}));
  const GuardedArray report(session, {}, HostArray(KL_U64, {sizeof(kl_report) / 8}));
  kl_call call = session.call();
  if (channel == Channel::kOwnReport) call.report = static_cast<kl_report*>(report.tensor()->data);

  kl_status status = kl_quantize(session.context(), x.tensor(), q.view(), nullptr, &call);
  if (channel == Channel::kOwnReport) {
    throw_if_failed(status);
    const kl_report wanted{KL_BAD_DATA, KL_CAUSE_NOT_FINITE, kFirstBad + 1};
    expect_same_bytes("the report", report.read().bytes, std::as_bytes(std::span(&wanted, 1)));
  } else {
    if (channel == Channel::kSynchronize && session.is_gpu()) {
      throw_if_failed(status);
      status = kl_synchronize(session.context(), session.stream());
    }
    expect(status == KL_BAD_DATA &&
               std::string_view(kl_last_error()).find(formatted("element {} ", kFirstBad)) != std::string_view::npos,
           "the status is {} and the message \"{}\"; expected KL_BAD_DATA at element {}", status, kl_last_error(),
           kFirstBad);
  }
  session.synchronize();  // Nothing is left for the context to report.
  const HostArray decoded = dequantize_on_host(suite.reference(), q.read().view(), KL_F32);
  expect(std::isnan(decoded.at(kFirstBad)), "the value decodes to {}; expected NaN", decoded.at(kFirstBad));
  expect(std::isfinite(decoded.at(0)), "a distant value decodes to {}", decoded.at(0));
}

}  // namespace

void quantize_cases(Suite& suite, const Session& session) {
  for (const int32_t dtype : kFloatTypes) {
    for (const Case& each : kCases) run_case(suite, session, each, dtype);
    for (const float bad : {std::numeric_limits<float>::quiet_NaN(), -std::numeric_limits<float>::infinity()}) {
      for (const Channel channel : {Channel::kOwnReport, Channel::kSynchronize, Channel::kBlockingCall}) {
        suite.run(formatted("quantize {} in {}, report channel {}", bad, dtype_name(dtype), static_cast<int>(channel)),
                  [&] { not_finite_case(suite, session, dtype, bad, channel); });
      }
    }
  }
}

}  // namespace kernlet::check
